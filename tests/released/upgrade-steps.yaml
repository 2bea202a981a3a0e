# The upgrade steps of CHANGELOG.md that the files here need. Each has what the refusal says, the text that it
# changes, and that text afterwards.
manifests.yaml:
  - ["`x-iapPermissions`", "  iapPermissions:", "  x-iapPermissions:"]
  - ["`x-authorizedProjects`", "  authorizedProjects:", "  x-authorizedProjects:"]
  - ["`x-somePlatformField`", "  somePlatformField:", "  x-somePlatformField:"]
  - ["`checksHost: true` on `acme/green`", "spec: {healthCheck: {}}", "spec: {healthCheck: {}, checksHost: true}"]
spellings.yaml:
  - ["`checksHost: true` on `acme/green`", "{name: green, organization: acme}}", "{name: green, organization: acme}, spec: {checksHost: true}}"]
traffic.yaml:
  - ["`checksHost: true` on `live`", "{endpoints: $live}", "{endpoints: $live, checksHost: true}"]
