//! Gives a session another path when its id comes from a new address. Ids can be read and forged, so nothing here
//! takes anything from a path that is in use.

use std::sync::Arc;

use super::path::{Path, Upstream};
use super::routing;
use super::session::Session;
use super::switchboard::Incoming;
use super::turn::Context;

pub const MAX_PATHS: usize = 4;
/// A permit stands for two descriptors, as a TCP connection needs.
const PATHS_BY_PERMIT: usize = 2;

impl Session {
    /// `spare` has a clone in each of the worker's paths beyond those. Says whether the path was added.
    pub fn add_path(
        &mut self,
        Incoming { port, pair, .. }: Incoming<'_>,
        spare: &Arc<()>,
        cx: &Context<'_>,
    ) -> bool {
        let Some(endpoint) = self.info.endpoint.as_ref().map(|endpoint| endpoint.addr) else { return false };
        if !self.is_confirmed()
            || pair.server != self.paths[0].pair.server
            || !routing::admits_move(pair.client.ip(), pair.server, &self.info, cx)
        {
            return false;
        }
        let needs_spare =
            |paths: &[Path]| paths.iter().filter(|path| path.spare.is_none()).count() >= PATHS_BY_PERMIT;
        let has_spare = Arc::strong_count(spare) <= cx.shared.capacity.quic_paths_per_worker;
        let is_full = self.paths.len() == MAX_PATHS || (needs_spare(&self.paths) && !has_spare);
        if is_full && !self.drop_a_path(cx) {
            return false;
        }
        let Ok(upstream) = Upstream::connect(endpoint, self.is_transparent.then(|| pair.client.ip())) else {
            return false;
        };
        let spare = needs_spare(&self.paths).then(|| spare.clone());
        self.paths.push(Path { upstream: Some(upstream), spare, ..Path::new(port.clone(), pair, cx.now) });
        self.is_changed = true;
        true
    }

    /// Drops one that the backend has ignored, or else an unconfirmed one, or else one that the client has left.
    fn drop_a_path(&mut self, cx: &Context<'_>) -> bool {
        let left_for = self.info.ingress.settings.hello_timeout;
        let others = self.paths.iter().enumerate().skip(1);
        let unneeded = others.filter(|(_, path)| !path.is_confirmed() || path.heard + left_for <= cx.now);
        let worst = unneeded.min_by_key(|(_, path)| (path.is_answered, path.is_confirmed(), path.heard));
        let Some((at, _)) = worst else { return false };
        self.paths.remove(at);
        self.is_changed = true;
        true
    }
}
