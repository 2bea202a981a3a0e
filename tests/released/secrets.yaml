# The state in Kubernetes. $account is the first 16 hex digits of the SHA-256 of the ACME directory's URL,
# and $note the first 32 of that of "the Secret dev/refused-tls".
labels: {app.kubernetes.io/managed-by: snigate}
# Made from these folders of state.json before the gateway starts.
stored:
  - {name: snigate-system/snigate-ca, type: Opaque, folder: ca, keys: [ca.crt, ca.key]}
  - {name: snigate-system/snigate-platform, type: Opaque, folder: platform, keys: &pair [tls.crt, tls.key, ca.crt, origin.json], builtin: true}
  - {name: dev/api-tls, type: &tls kubernetes.io/tls, folder: certificates/dev/api, keys: *pair, builtin: true}
  - {name: dev/old-tls, type: *tls, folder: certificates/dev/old, keys: *pair, builtin: true}
  - {name: dev/inner-identity, type: *tls, folder: identities/dev/inner, keys: *pair, builtin: true}
  - {name: snigate-system/snigate-acme-$account, type: Opaque, folder: acme/$account, keys: [account.json]}
  - {name: snigate-system/snigate-records, type: Opaque, folder: certificates/dev/refused, file: attempts.json, keys: [$note.attempts.json]}
# What the gateway makes for a `custom` Domain `new`, and an enforced `platform` one, `fresh`.
written:
  - {name: dev/new-tls, type: *tls, keys: *pair}
  - {name: dev/fresh-tls, type: *tls, keys: *pair}
  - {name: dev/fresh-identity, type: *tls, keys: *pair}
