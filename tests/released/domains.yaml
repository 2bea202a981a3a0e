# The Domains of tests/gateway/released/state.rs, as `/status` lists them.
- metadata: {name: api, namespace: dev}
  host: api.test
  status:
    phase: Ready
    tlsStatus: Active
    message: <string>
    certIssued: true
    domainReady: true
    certificateRef: {name: api-tls, namespace: dev}
    domainMappingRef: {name: api.test, namespace: dev}
    claimedHost: api.test
    expiresAt: <time>
    conditions:
      - {type: DomainClaimReady, status: "True", reason: Mapped, message: <string>, lastTransitionTime: <time>}
      - {type: CertificateReady, status: "True", reason: Issued}
      - {type: Ready, status: "True", reason: Serving}
      - ...
- metadata: {name: aaa}
  status: {phase: Failed, tlsStatus: Failed, domainReady: false, conditions: [{type: DomainClaimReady, status: "False", reason: ClaimRefused}, ...]}
- metadata: {name: new}
  status: {phase: Provisioning, tlsStatus: Provisioning, certIssued: true, domainReady: false}
- metadata: {name: orphan}
  status: {phase: Pending, tlsStatus: Disabled, certIssued: false}
- ...
