//! One attempt at an endpoint, as offload sees it: prepared before the connect, and armed before the hello.

use std::net::SocketAddr;
use std::sync::Arc;

use socket2::Socket;

use super::engine::Offload;
use super::flow::Flow;
use super::tuple::Ends;
use crate::dataplane::listen::local_addr;
use crate::model::address::unmapped;
use crate::telemetry::OffloadResult;

pub struct Offer {
    offload: Arc<Offload>,
    stage: OfferStage,
}

enum OfferStage {
    Prepared { client: Ends, endpoint: SocketAddr },
    Armed(Flow),
    Declined(OffloadResult),
}

impl Offer {
    /// `backend` is yet to connect to `endpoint`. A client that `is_silent` waits for the endpoint to speak.
    pub fn new(
        offload: &Arc<Offload>,
        client: &Socket,
        backend: &Socket,
        endpoint: SocketAddr,
        is_silent: bool,
    ) -> Box<Self> {
        let remote = client.peer_addr().ok().and_then(|address| address.as_socket()).map(unmapped);
        let endpoint = unmapped(endpoint);
        let stage = match remote.zip(local_addr(client)) {
            None => OfferStage::Declined(OffloadResult::Unanswered),
            Some((remote, local))
                if [remote, endpoint].iter().any(|end| end.ip().is_loopback() || end.ip() == local.ip()) =>
            {
                OfferStage::Declined(OffloadResult::Unseen)
            }
            Some((remote, _)) if remote.is_ipv4() != endpoint.is_ipv4() => {
                OfferStage::Declined(OffloadResult::Family)
            }
            // Its endpoint may speak before the gateway has chosen it among those that race.
            Some(_) if is_silent => OfferStage::Declined(OffloadResult::EarlyData),
            Some((remote, local)) => {
                offload.kernel.match_terms(client, backend);
                OfferStage::Prepared { client: Ends { remote, local }, endpoint }
            }
        };
        Box::new(Self { offload: offload.clone(), stage })
    }

    /// Comes before the last of the `expected` bytes are sent, and does nothing a second time.
    pub fn arm(&mut self, backend: &Socket, expected: usize) {
        if let OfferStage::Prepared { client, endpoint } = self.stage {
            let ends = local_addr(backend).map(|local| [client, Ends { remote: endpoint, local }]);
            let flow = ends.and_then(|ends| Flow::arm(&self.offload, ends, expected as u32));
            self.stage = flow.map_or(OfferStage::Declined(OffloadResult::Full), OfferStage::Armed);
        }
    }

    /// For the attempt that has won. Gives its flow, or counts why it has none.
    pub fn conclude(self, has_sent_all: bool) -> Option<Flow> {
        self.offload.count(match self.stage {
            OfferStage::Armed(flow) if has_sent_all => return Some(flow),
            OfferStage::Declined(reason) => reason,
            OfferStage::Armed(_) | OfferStage::Prepared { .. } => OffloadResult::EarlyData,
        });
        None
    }
}
