//! Which policy a target gets, by Gateway API's rules: the oldest wins, and one for a section goes over one for the whole.

use std::collections::HashMap;
use std::sync::Arc;

use super::fault::Fault;
use crate::manifest::ingress::IngressSpec;
use crate::manifest::policy::{Fields, PolicyPart};
use crate::model::{ActionSpec, Backend};
use crate::source::kubernetes::object::{Key, Object, Objects};
use crate::source::kubernetes::objects::{BackendPolicy, Kind, ListenerPolicy, PolicySpec, RoutePolicy};

pub trait Policy: Kind {
    type Part: PolicyPart;

    fn spec(&self) -> &PolicySpec;
}

macro_rules! policies {
    ($($kind:ty: $part:ident),+) => {$(
        impl Policy for $kind {
            type Part = $part;

            fn spec(&self) -> &PolicySpec {
                &self.spec
            }
        }
    )+};
}

policies!(ListenerPolicy: IngressSpec, RoutePolicy: ActionSpec, BackendPolicy: Backend);

pub struct PolicyVerdict<K> {
    pub object: Arc<Object<K>>,
    invalid: Option<String>,
    /// For each of its `targetRefs`. `None` where that is nothing of this installation's.
    pub targets: Vec<Option<Result<(), Fault>>>,
    /// What it asks for in vain.
    pub notes: Vec<String>,
}

/// What a target, or one section of it, gets.
#[derive(Default)]
pub struct Effect {
    pub fields: Fields,
    /// Why it is closed: a policy has guards for it that can't be applied.
    pub closed: Option<String>,
    sources: Vec<usize>,
}

pub struct Attachments<K> {
    /// Oldest first.
    policies: Vec<PolicyVerdict<K>>,
    /// The places of policies, and of their references.
    by_target: HashMap<Key, Vec<(usize, usize)>>,
}

impl<K: Policy> Attachments<K> {
    /// `check` may refuse what a file would take.
    pub fn new(objects: &Objects<K>, check: impl Fn(&K::Part) -> Result<(), String>) -> Self {
        let mut objects: Vec<_> = objects.values().collect();
        objects.sort_by_cached_key(|object| object.seniority());
        let mut by_target = HashMap::<_, Vec<_>>::new();
        let judge = |(at, object): (usize, &Arc<Object<K>>)| {
            let PolicySpec { target_refs, fields } = object.body.spec();
            for (reference, target) in target_refs.iter().enumerate() {
                by_target
                    .entry((object.namespace.clone(), target.name.clone()))
                    .or_default()
                    .push((at, reference));
            }
            let read = K::Part::from_fields(fields).and_then(|(part, notes)| check(&part).map(|()| notes));
            let (invalid, targets) = (read.as_ref().err().cloned(), vec![None; target_refs.len()]);
            PolicyVerdict { object: object.clone(), invalid, targets, notes: read.unwrap_or_default() }
        };
        Self { policies: objects.into_iter().enumerate().map(judge).collect(), by_target }
    }

    /// `section` is one of the target's `sections`. A policy for one that it lacks bears on them all.
    pub fn effect<T: Kind>(
        &mut self,
        target: &Object<T>,
        section: Option<&str>,
        sections: &[&str],
    ) -> Effect {
        let mut effect = Effect::default();
        let Some(references) =
            (!self.by_target.is_empty()).then(|| self.by_target.get(&target.key())).flatten()
        else {
            return effect;
        };
        // That of the whole target, and that of the section.
        let mut winners: [Option<Arc<Object<K>>>; 2] = [None, None];
        for &(at, reference) in references {
            let policy = &mut self.policies[at];
            let PolicySpec { target_refs, fields } = policy.object.body.spec();
            let named = target_refs[reference].section_name.as_deref();
            let winner = &mut winners[usize::from(named.is_some())];
            let mut guards = K::Part::guards(fields).peekable();
            let (verdict, loses_guards) = match (named, &policy.invalid, &*winner) {
                (Some(name), ..) if !sections.contains(&name) => {
                    let why = format!("the {} {} has no section `{name}`", T::KIND, target.name);
                    (Err(("TargetNotFound", why)), guards.peek().is_some())
                }
                (Some(_), ..) if named != section => continue,
                (_, Some(why), _) => (Err(("Invalid", why.clone())), guards.peek().is_some()),
                (.., Some(older)) if older.uid != policy.object.uid || older.name != policy.object.name => (
                    Err(("Conflicted", format!("the older policy {} has this target", older.name))),
                    guards.any(|(key, value)| older.body.spec().fields.get(key) != Some(value)),
                ),
                _ => {
                    *winner = Some(policy.object.clone());
                    effect.sources.push(at);
                    (Ok(()), false)
                }
            };
            if loses_guards {
                effect.closed = Some(format!(
                    "it is closed, because the guards of the {} {} can't be applied",
                    K::KIND,
                    policy.object.name
                ));
            }
            let closing =
                if loses_guards { "; the target is closed, because its guards would be lost" } else { "" };
            policy.targets[reference] = Some(verdict.map_err(|(reason, why)| (reason, why + closing)));
        }
        let fields = winners.iter().flatten().flat_map(|policy| policy.body.spec().fields.clone());
        effect.fields.extend(fields.filter(|(_, value)| !value.is_null()));
        effect
    }

    /// Reads what the policies of an effect say together. `None` if that is nothing, or if it closes the target.
    pub fn read(&mut self, effect: &mut Effect) -> Option<K::Part> {
        let read = (!effect.fields.is_empty()).then(|| K::Part::from_fields(&effect.fields))?;
        read.map(|(part, _)| part)
            .map_err(|why| effect.closed = Some(format!("its policies don't go together: {why}")))
            .ok()
    }

    /// Has the status of the effect's policies that set `field` say why it has none.
    pub fn note(&mut self, effect: &Effect, field: &str, why: &str) {
        let note = format!("`{field}` is ignored: {why}");
        for &at in &effect.sources {
            let policy = &mut self.policies[at];
            if policy.object.body.spec().fields.contains_key(field) && !policy.notes.contains(&note) {
                policy.notes.push(note.clone());
            }
        }
    }

    pub fn finish(mut self, exists: impl Fn(&Key) -> bool) -> Vec<PolicyVerdict<K>> {
        for (key, references) in self.by_target.iter().filter(|(key, _)| !exists(key)) {
            for &(at, reference) in references {
                self.policies[at].targets[reference] =
                    Some(Err(("TargetNotFound", format!("this namespace has no target named {}", key.1))));
            }
        }
        self.policies
    }
}
