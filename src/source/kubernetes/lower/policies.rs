//! Which policy a target gets, by Gateway API's rules: the oldest wins, and one for a section goes over one for the whole.

use std::collections::HashMap;
use std::sync::Arc;

use crate::manifest::policy::{Fields, PolicyPart};
use crate::model::ObjectId;
use crate::source::ClusterSettings;
use crate::source::kubernetes::objects::{
    KubeKind, KubeObject, KubeObjects, ObjectKey, Policy, PolicySpec, StatusFault, TargetRef, object_key,
    oldest_first,
};

/// The reason of an object that only `--strict` refuses.
pub const STRICT: &str = "Strict";

pub struct PolicyVerdict<K> {
    pub object: Arc<KubeObject<K>>,
    /// The warnings about its fields, or the first error.
    findings: Result<Vec<String>, String>,
    /// For each of its `targetRefs`. `None` where the target is none of this installation's.
    pub targets: Vec<Option<Result<(), StatusFault>>>,
    /// Says of each field that has no effect why it has none.
    pub notes: Vec<String>,
    /// The routes to which its `httpPort`, `http` or `nonTls` adds a rule.
    pub plain_routes: Vec<ObjectId>,
}

/// What the policies of a target, or of one section of it, say together.
pub struct EffectivePolicy<K: Policy> {
    /// `None` if they set nothing, or don't go together.
    pub spec: Option<K::Spec>,
    /// The same as it is written, which tells a field that is set from a default.
    pub fields: Fields,
    /// Why the target may serve nobody.
    pub closed: Option<StatusFault>,
    /// The policy for the whole target, and the one for the section.
    winners: [Option<Attachment>; 2],
}

impl<K: Policy> EffectivePolicy<K> {
    pub fn is_guard(&self, field: &str) -> bool {
        self.fields.get(field).is_some_and(|value| K::Spec::is_guard(field, value))
    }
}

/// The place of a policy, and the place of one of its `targetRefs`.
type Attachment = (usize, usize);

pub struct Attachments<K> {
    /// Oldest first.
    policies: Vec<PolicyVerdict<K>>,
    /// By the target's name, whatever its kind, and with whether it exists.
    by_target: HashMap<ObjectKey, Vec<(Attachment, bool)>>,
    strict: bool,
}

impl<K: Policy> Attachments<K> {
    /// `exists` is given a target's kind and name. `check` may refuse what a file would take.
    pub fn new(
        objects: &KubeObjects<K>,
        settings: &ClusterSettings,
        exists: impl Fn(&str, &ObjectKey) -> bool,
        check: impl Fn(&K::Spec) -> Result<(), String>,
    ) -> Self {
        let mut by_target = HashMap::<_, Vec<_>>::new();
        let judge = |(at, object): (usize, &Arc<KubeObject<K>>)| {
            let PolicySpec { target_refs, fields } = object.body.spec();
            let mut targets = Vec::new();
            for (reference, target) in target_refs.iter().enumerate() {
                let key = object_key(&object.namespace, &target.name);
                let kind = kind_of::<K>(target);
                let is_found = exists(kind, &key);
                let why = || format!("this namespace has no target named {} of the kind {kind}", target.name);
                targets.push((!is_found).then(|| Err(("TargetNotFound", why()))));
                by_target.entry(key).or_default().push(((at, reference), is_found));
            }
            let read = K::Spec::from_fields(fields);
            let findings = read.and_then(|(spec, warnings)| check(&spec).map(|()| warnings));
            PolicyVerdict {
                object: object.clone(),
                targets,
                notes: findings.clone().unwrap_or_default(),
                findings,
                plain_routes: Vec::new(),
            }
        };
        let policies = oldest_first(objects).into_iter().enumerate().map(judge).collect();
        Self { policies, by_target, strict: settings.strict }
    }

    /// `section` is one of the target's `sections`. A policy for a section that the target lacks bears on them all.
    pub fn effective<T: KubeKind>(
        &mut self,
        target: &KubeObject<T>,
        section: Option<&str>,
        sections: &[&str],
    ) -> EffectivePolicy<K> {
        let mut effective =
            EffectivePolicy { spec: None, fields: Fields::new(), closed: None, winners: [None; 2] };
        for ((at, reference), is_found) in self.by_target.get(&target.key()).cloned().unwrap_or_default() {
            let policy = &self.policies[at];
            let PolicySpec { target_refs, fields } = policy.object.body.spec();
            let named = target_refs[reference].section_name.as_deref();
            let kind = kind_of::<K>(&target_refs[reference]);
            let winner = &mut effective.winners[usize::from(named.is_some())];
            let older =
                winner.filter(|(older, _)| *older != at).map(|(older, _)| &self.policies[older].object);
            let mut lost_guards: Vec<_> =
                fields.iter().filter(|(key, value)| K::Spec::is_guard(key, value)).collect();
            let fault = match (named, &policy.findings, older) {
                _ if kind != T::KIND && (is_found || kind != K::TARGETS[0]) => continue,
                // A `kind` that is left out takes the default, and the guards were probably meant for this target.
                _ if kind != T::KIND => {
                    let why = format!("there is no {kind} {}, so write `kind: {}`", target.name, T::KIND);
                    ("TargetNotFound", why)
                }
                (Some(name), ..) if !sections.contains(&name) => {
                    ("TargetNotFound", format!("the {} {} has no section `{name}`", T::KIND, target.name))
                }
                (Some(_), ..) if named != section => continue,
                (_, Err(why), _) => ("Invalid", why.clone()),
                (.., Some(older)) => {
                    lost_guards.retain(|(key, value)| older.body.spec().fields.get(*key) != Some(value));
                    ("Conflicted", format!("the older policy {} has this target", older.name))
                }
                _ => {
                    *winner = Some((at, reference));
                    self.policies[at].targets[reference].get_or_insert(Ok(()));
                    continue;
                }
            };
            if lost_guards.is_empty() {
                self.policies[at].targets[reference] = Some(Err(fault));
            } else {
                self.refuse(&mut effective, (at, reference), fault);
            }
        }

        if let Some(demand) = target.policy_demand.as_ref().filter(|_| effective.winners == [None; 2]) {
            let why = format!("it is closed until a {} for it is accepted, because {demand}", K::KIND);
            effective.closed = Some(("PolicyRequired", why));
        }
        for winner @ (at, _) in effective.winners.into_iter().flatten() {
            let PolicyVerdict { object, findings, .. } = &self.policies[at];
            let fields = object.body.spec().fields.clone();
            effective.fields.extend(fields.into_iter().filter(|(_, value)| !value.is_null()));
            if let Some(warning) = findings.iter().flatten().next().filter(|_| self.strict) {
                let fault = strict_fault(warning);
                self.refuse(&mut effective, winner, fault);
            }
        }
        match (!effective.fields.is_empty()).then(|| K::Spec::from_fields(&effective.fields)) {
            Some(Ok((spec, _))) => effective.spec = Some(spec),
            Some(Err(why)) => {
                let why = format!("it is closed, because its policies don't go together: {why}");
                effective.closed = Some(("UnsupportedValue", why));
            }
            None => {}
        }
        effective
    }

    /// Has the policy that sets `field` say why that has no effect. Going without a guard closes the target, as any
    /// warning does under `--strict`.
    pub fn ignore(&mut self, effective: &mut EffectivePolicy<K>, field: &str, why: &str) {
        let Some(source) = self.source(effective, field).filter(|_| effective.fields.contains_key(field))
        else {
            return;
        };
        let note = format!("`{field}` is ignored: {why}");
        if effective.is_guard(field) {
            self.refuse(effective, source, ("Invalid", note));
        } else {
            self.warn(effective, field, note);
        }
    }

    /// Has the policy that sets `field` give a warning, which under `--strict` closes the target.
    pub fn warn(&mut self, effective: &mut EffectivePolicy<K>, field: &str, warning: String) {
        match self.source(effective, field).filter(|_| self.strict) {
            Some(source) => self.refuse(effective, source, strict_fault(&warning)),
            None => self.note(effective, field, warning),
        }
    }

    /// Whether `field` is set by the policy for the whole target, and not by that for the section.
    pub fn is_inherited(&self, effective: &EffectivePolicy<K>, field: &str) -> bool {
        self.source(effective, field) == effective.winners[0]
    }

    /// Adds to the status of the policy that sets `field`.
    pub fn note(&mut self, effective: &EffectivePolicy<K>, field: &str, note: String) {
        let Some((at, _)) = self.source(effective, field) else { return };
        if !self.policies[at].notes.contains(&note) {
            self.policies[at].notes.push(note);
        }
    }

    /// Records that `field` adds a rule to `route`, so that its policy is told if that rule is closed.
    pub fn record_plain_route(&mut self, effective: &EffectivePolicy<K>, field: &str, route: ObjectId) {
        if let Some((at, _)) = self.source(effective, field) {
            self.policies[at].plain_routes.push(route);
        }
    }

    pub fn finish(self) -> Vec<PolicyVerdict<K>> {
        self.policies
    }

    /// The policy whose value for `field` counts.
    fn source(&self, effective: &EffectivePolicy<K>, field: &str) -> Option<Attachment> {
        let mut winners = effective.winners.into_iter().flatten();
        winners.rfind(|(at, _)| self.policies[*at].object.body.spec().fields.contains_key(field))
    }

    /// Doesn't accept the policy, and closes its target.
    fn refuse(&mut self, effective: &mut EffectivePolicy<K>, source: Attachment, (reason, why): StatusFault) {
        let (at, reference) = source;
        let policy = &mut self.policies[at];
        let closing =
            format!("it is closed, because the {} {} can't be applied", K::KIND, policy.object.name);
        effective.closed.get_or_insert((if reason == STRICT { STRICT } else { "UnsupportedValue" }, closing));
        policy.targets[reference] = Some(Err((reason, format!("{why}; the target is closed"))));
    }
}

fn kind_of<K: Policy>(target: &TargetRef) -> &str {
    if target.kind.is_empty() { K::TARGETS[0] } else { &target.kind }
}

pub fn strict_fault(warning: &str) -> StatusFault {
    (STRICT, format!("`--strict` refuses it for a warning: {warning}"))
}
