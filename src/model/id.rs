//! What tells one object from every other, and the name that people know it by.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::sync::{Arc, LazyLock};

use super::text::{Shown, bounded_name};

pub const DEFAULT_NAMESPACE: &str = "default";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    TlsRoute,
    DeploymentConfig,
    HostMap,
    PublicIngress,
    PrivateIngress,
    Route,
    Domain,

    /// Gateway API's TLSRoute.
    GatewayRoute,
    /// One port that Gateways listen on.
    GatewayPort,
    /// One port of a Kubernetes Service.
    Service,
    /// One listener of a Gateway.
    GatewayListener,
    /// Kubernetes' Ingress.
    Ingress,
    /// Gateway API's TCPRoute.
    GatewayTcpRoute,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::GatewayRoute => f.write_str("TLSRoute"),
            Self::GatewayTcpRoute => f.write_str("TCPRoute"),
            _ => write!(f, "{self:?}"),
        }
    }
}

/// The value of each of [`Scope::KEYS`], where it is set. A scope that sets none is `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Scope(Option<Arc<[Option<Box<str>>; Scope::KEYS.len()]>>);

/// A [`Scope`] that borrows its values, for looking one up.
pub type ScopeRef<'a> = [Option<&'a str>; Scope::KEYS.len()];

impl Scope {
    /// In the order in which they make up a full name.
    pub const KEYS: [&str; 5] =
        ["organization", "organizational-unit", "environment", "project", "namespace"];

    /// An empty value is no value.
    pub fn new(values: ScopeRef<'_>) -> Self {
        let values = values.map(|value| value.filter(|value| !value.is_empty()).map(Box::from));
        Self(values.iter().any(Option::is_some).then(|| values.into()))
    }

    pub fn of_namespace(namespace: &str) -> Self {
        Self::new([None, None, None, None, Some(namespace)])
    }

    pub fn values(&self) -> ScopeRef<'_> {
        self.0.as_ref().map(|values| values.each_ref().map(Option::as_deref)).unwrap_or_default()
    }

    pub fn namespace(&self) -> &str {
        let [.., namespace] = self.values();
        namespace.unwrap_or(DEFAULT_NAMESPACE)
    }

    pub fn key_count(&self) -> usize {
        self.values().iter().flatten().count()
    }

    /// The scopes that enclose this one and set `keys` of its keys.
    pub fn enclosing(&self, keys: usize) -> impl Iterator<Item = ScopeRef<'_>> {
        let values = self.values();
        let set: u32 = (0..).zip(values).map(|(key, value)| u32::from(value.is_some()) << key).sum();
        (0..=set)
            .filter(move |subset| subset & !set == 0 && subset.count_ones() as usize == keys)
            .map(move |subset| std::array::from_fn(|key| values[key].filter(|_| subset >> key & 1 == 1)))
    }
}

/// A kind, a scope and a name. It displays as the full name, safe for a terminal, and is cheap to clone and to hash.
#[derive(Clone)]
pub struct ObjectId(Arc<Parts>);

#[derive(PartialEq, Eq)]
struct Parts {
    /// Of the full name. A reload looks each id up several times, and this makes that cheap.
    hash: u32,
    full_name: Arc<str>,
    kind: Kind,
    scope: Scope,
    /// Where the name starts in the full name.
    name_at: u16,
    /// The name, where the full name is too long to end with it.
    cut_name: Option<Box<Box<str>>>,
}

impl ObjectId {
    pub fn new(kind: Kind, scope: Scope, name: &str) -> Self {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let parts: Vec<&str> = scope.values().into_iter().flatten().chain([name]).collect();
        let full_name: Arc<str> = bounded_name(parts.join("/")).into();
        let name_at = full_name.strip_suffix(name).and_then(|start| u16::try_from(start.len()).ok());
        let cut_name = name_at.is_none().then(|| Box::new(name.into()));
        let hash = HASHER.hash_one(&full_name) as u32;
        Self(Arc::new(Parts { hash, full_name, kind, scope, name_at: name_at.unwrap_or(0), cut_name }))
    }

    pub fn unscoped(kind: Kind, name: &str) -> Self {
        Self::new(kind, Scope::default(), name)
    }

    /// The scope's values and then the name, joined by `/`. It is the object's label, unless another's reads alike.
    pub fn full_name(&self) -> &Arc<str> {
        &self.0.full_name
    }

    /// `label` followed by the kind and the scope, for objects whose labels read alike.
    pub fn spelt_out(&self, label: &str) -> Arc<str> {
        let is_plain = |value: &str| value.chars().all(|c| c.is_alphanumeric() || "-_./:".contains(c));
        // A long name was cut from the label, and may be all that differs.
        let long_name = ("name", Some(self.name()).filter(|name| !label.ends_with(name)));
        let mut label = format!("{label} ({}", self.kind());
        for (key, value) in Scope::KEYS.into_iter().zip(self.scope().values()).chain([long_name]) {
            match value {
                Some(value) if is_plain(value) => label += &format!(" {key}={value}"),
                Some(value) => label += &format!(" {key}={value:?}"),
                None => {}
            }
        }
        bounded_name(label + ")").into()
    }

    pub fn kind(&self) -> Kind {
        self.0.kind
    }

    pub fn scope(&self) -> &Scope {
        &self.0.scope
    }

    pub fn name(&self) -> &str {
        let Parts { full_name, name_at, cut_name, .. } = &*self.0;
        cut_name.as_deref().map_or(&full_name[usize::from(*name_at)..], |name| name)
    }
}

impl PartialEq for ObjectId {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl Eq for ObjectId {}

impl Hash for ObjectId {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u32(self.0.hash);
    }
}

/// By full name first, which is the order that breaks a tie between routes.
impl Ord for ObjectId {
    fn cmp(&self, other: &Self) -> Ordering {
        // Of two that read alike, the one whose scope leaves the later keys unset comes first.
        let later_keys = |id: &Self| id.scope().values().map(|value| value.is_some()).into_iter().rev();
        self.full_name()
            .cmp(other.full_name())
            .then_with(|| self.kind().cmp(&other.kind()))
            .then_with(|| later_keys(self).cmp(later_keys(other)))
            .then_with(|| (self.scope(), self.name()).cmp(&(other.scope(), other.name())))
    }
}

impl PartialOrd for ObjectId {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Shown(self.full_name()).fmt(f)
    }
}

impl fmt::Debug for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {self}", self.kind())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn ids_that_read_alike_differ_and_can_be_spelt_apart() {
        let in_environment = Scope::new([None, None, Some("a"), None, None]);
        let ids = [
            ObjectId::new(Kind::TlsRoute, Scope::of_namespace("a"), "b/c"),
            ObjectId::new(Kind::TlsRoute, Scope::of_namespace("a/b"), "c"),
            ObjectId::new(Kind::TlsRoute, in_environment, "b/c"),
            ObjectId::new(Kind::Route, Scope::of_namespace("a"), "b/c"),
            ObjectId::unscoped(Kind::TlsRoute, "a/b/c"),
        ];
        assert!(ids.iter().all(|id| id.to_string() == "a/b/c"));
        assert_eq!(ids.iter().collect::<HashSet<_>>().len(), ids.len());
        assert_eq!(ids.iter().map(|id| id.spelt_out("a/b/c")).collect::<HashSet<_>>().len(), ids.len());
        assert_eq!(&*ids[0].spelt_out("a/b/c"), "a/b/c (TlsRoute namespace=a)");
    }

    #[test]
    fn a_name_is_whole_where_the_full_name_is_cut() {
        let long = "é".repeat(999);
        for (namespace, name) in [("", "a"), ("é", "a/b"), ("a", &long), (&long, "a"), ("", &long)] {
            assert_eq!(ObjectId::new(Kind::TlsRoute, Scope::of_namespace(namespace), name).name(), name);
        }
    }

    #[test]
    fn enclosing_scopes_set_a_subset_of_the_keys() {
        let scope = Scope::new([Some("o"), None, Some("e"), None, Some("")]);
        let of_size = |keys| scope.enclosing(keys).collect::<Vec<_>>();
        assert_eq!(of_size(0), [[None; 5]]);
        assert_eq!(of_size(1), [[Some("o"), None, None, None, None], [None, None, Some("e"), None, None]]);
        assert_eq!(of_size(2), [scope.values()]);
    }
}
