# Printed by `snigate crds --policies`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    gateway.networking.k8s.io/policy: Direct
  name: listenerpolicies.snigate.io
spec:
  group: snigate.io
  names:
    kind: ListenerPolicy
    plural: listenerpolicies
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.targetRefs[0].name
      name: Target
      type: string
    - jsonPath: .status.ancestors[0].conditions[0].reason
      name: Status
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        properties:
          spec:
            properties:
              acceptProxyProtocol:
                description: Peers that must send a PROXY header.
                items:
                  type: string
                nullable: true
                type: array
              allow:
                description: Client IPs or CIDRs to admit.
                items:
                  type: string
                minItems: 1
                nullable: true
                type: array
              deny:
                description: Client IPs or CIDRs to refuse; wins over allow.
                items:
                  type: string
                nullable: true
                type: array
              helloTimeout:
                description: 'From the accept to a whole hello. Default: 10s.'
                nullable: true
                pattern: ^(([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|µs|ms|s|m|h))*$
                type: string
              httpListen:
                description: Addresses for plain HTTP, which is redirected to HTTPS or passed on by a rule's httpPort or http.
                items:
                  type: string
                nullable: true
                type: array
              idleTimeout:
                description: 'For rules that set none. Default: 1h.'
                nullable: true
                pattern: ^(([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|µs|ms|s|m|h))*$
                type: string
              maxConnections:
                description: Open at once. A rule's limit is held against all of its route's connections.
                minimum: 1
                nullable: true
                type: integer
              maxConnectionsPerClient:
                description: Open at once from one client. An IPv6 client is its /64.
                minimum: 1
                nullable: true
                type: integer
              maxRatePerClient:
                description: New connections a second from one client, with a burst of one second's worth. A file may also have a count over a duration, as in 400/10s.
                minimum: 1
                nullable: true
                type: integer
              nonTls:
                description: Where connections go whose first bytes aren't TLS. The first entry that takes them wins.
                items:
                  properties:
                    afterSilence:
                      description: Also takes clients that say nothing for this long.
                      nullable: true
                      pattern: ^(([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|µs|ms|s|m|h))*$
                      type: string
                    allow:
                      description: Client IPs or CIDRs to admit.
                      items:
                        type: string
                      minItems: 1
                      nullable: true
                      type: array
                    client:
                      description: Holds for these client IPs or CIDRs. Other clients go on to the next entry.
                      items:
                        type: string
                      minItems: 1
                      nullable: true
                      type: array
                    deny:
                      description: Client IPs or CIDRs to refuse; wins over allow.
                      items:
                        type: string
                      nullable: true
                      type: array
                    deploymentConfig:
                      description: The backend's name, in place of destinations.
                      maxLength: 253
                      minLength: 1
                      nullable: true
                      type: string
                    destinations:
                      description: One is drawn by weight.
                      items:
                        properties:
                          deploymentConfig:
                            description: The backend's name.
                            maxLength: 253
                            minLength: 1
                            type: string
                          drain:
                            description: It gets no new connection, and its open ones go on.
                            nullable: true
                            type: boolean
                          port:
                            description: Dials the backend's hosts at this port.
                            maximum: 65535
                            minimum: 0
                            nullable: true
                            type: integer
                          standby:
                            description: It gets connections only while no other destination has an endpoint that works.
                            nullable: true
                            type: boolean
                          weight:
                            description: Its share is its weight over the sum. 0 means 100.
                            maximum: 100
                            minimum: 0
                            nullable: true
                            type: integer
                        required:
                        - deploymentConfig
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      minItems: 1
                      nullable: true
                      type: array
                    idleTimeout:
                      description: Resets a connection that moves no byte for this long; 0s is never.
                      nullable: true
                      pattern: ^(([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|µs|ms|s|m|h))*$
                      type: string
                    maxConnections:
                      description: Open at once. A rule's limit is held against all of its route's connections.
                      minimum: 1
                      nullable: true
                      type: integer
                    maxConnectionsPerClient:
                      description: Open at once from one client. An IPv6 client is its /64.
                      minimum: 1
                      nullable: true
                      type: integer
                    maxRatePerClient:
                      description: New connections a second from one client, with a burst of one second's worth. A file may also have a count over a duration, as in 400/10s.
                      minimum: 1
                      nullable: true
                      type: integer
                    port:
                      description: Dials the backend's hosts at this port.
                      maximum: 65535
                      minimum: 1
                      nullable: true
                      type: integer
                    protocol:
                      description: 'Takes the clients of this protocol. Default: all that no earlier entry takes.'
                      enum:
                      - ssh
                      - http
                      - openvpn
                      - socks5
                      - rdp
                      nullable: true
                      type: string
                    refuse:
                      description: Denies every client, in place of destinations, so that no wider match takes them.
                      nullable: true
                      type: boolean
                    startsWith:
                      description: 'Takes the clients whose first bytes are this text, or hex: and these bytes.'
                      nullable: true
                      type: string
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                maxItems: 64
                nullable: true
                properties:
                  afterSilence:
                    description: Also takes clients that say nothing for this long.
                    nullable: true
                    pattern: ^(([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|µs|ms|s|m|h))*$
                    type: string
                  allow:
                    description: Client IPs or CIDRs to admit.
                    items:
                      type: string
                    minItems: 1
                    nullable: true
                    type: array
                  client:
                    description: Holds for these client IPs or CIDRs. Other clients go on to the next entry.
                    items:
                      type: string
                    minItems: 1
                    nullable: true
                    type: array
                  deny:
                    description: Client IPs or CIDRs to refuse; wins over allow.
                    items:
                      type: string
                    nullable: true
                    type: array
                  deploymentConfig:
                    description: The backend's name, in place of destinations.
                    maxLength: 253
                    minLength: 1
                    nullable: true
                    type: string
                  destinations:
                    description: One is drawn by weight.
                    items:
                      properties:
                        deploymentConfig:
                          description: The backend's name.
                          maxLength: 253
                          minLength: 1
                          type: string
                        drain:
                          description: It gets no new connection, and its open ones go on.
                          nullable: true
                          type: boolean
                        port:
                          description: Dials the backend's hosts at this port.
                          maximum: 65535
                          minimum: 0
                          nullable: true
                          type: integer
                        standby:
                          description: It gets connections only while no other destination has an endpoint that works.
                          nullable: true
                          type: boolean
                        weight:
                          description: Its share is its weight over the sum. 0 means 100.
                          maximum: 100
                          minimum: 0
                          nullable: true
                          type: integer
                      required:
                      - deploymentConfig
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    minItems: 1
                    nullable: true
                    type: array
                  idleTimeout:
                    description: Resets a connection that moves no byte for this long; 0s is never.
                    nullable: true
                    pattern: ^(([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|µs|ms|s|m|h))*$
                    type: string
                  maxConnections:
                    description: Open at once. A rule's limit is held against all of its route's connections.
                    minimum: 1
                    nullable: true
                    type: integer
                  maxConnectionsPerClient:
                    description: Open at once from one client. An IPv6 client is its /64.
                    minimum: 1
                    nullable: true
                    type: integer
                  maxRatePerClient:
                    description: New connections a second from one client, with a burst of one second's worth. A file may also have a count over a duration, as in 400/10s.
                    minimum: 1
                    nullable: true
                    type: integer
                  port:
                    description: Dials the backend's hosts at this port.
                    maximum: 65535
                    minimum: 1
                    nullable: true
                    type: integer
                  protocol:
                    description: 'Takes the clients of this protocol. Default: all that no earlier entry takes.'
                    enum:
                    - ssh
                    - http
                    - openvpn
                    - socks5
                    - rdp
                    nullable: true
                    type: string
                  refuse:
                    description: Denies every client, in place of destinations, so that no wider match takes them.
                    nullable: true
                    type: boolean
                  startsWith:
                    description: 'Takes the clients whose first bytes are this text, or hex: and these bytes.'
                    nullable: true
                    type: string
                x-kubernetes-preserve-unknown-fields: true
              onNoMatch:
                description: 'What a hello that no route takes gets. Default: alert.'
                enum:
                - alert
                - close
                nullable: true
                type: string
              postgres:
                description: Also takes PostgreSQL's SSLRequest.
                nullable: true
                type: boolean
              quic:
                description: 'Also takes QUIC, over UDP at the same addresses. Default: false.'
                nullable: true
                type: boolean
              quicIdleTimeout:
                description: 'Ends a QUIC session that has been silent for this long. Default: 2m.'
                nullable: true
                pattern: ^(([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|µs|ms|s|m|h))*$
                type: string
              targetRefs:
                items:
                  properties:
                    group:
                      default: gateway.networking.k8s.io
                      enum:
                      - gateway.networking.k8s.io
                      type: string
                    kind:
                      default: Gateway
                      enum:
                      - Gateway
                      type: string
                    name:
                      maxLength: 253
                      minLength: 1
                      type: string
                    sectionName:
                      maxLength: 253
                      minLength: 1
                      type: string
                  required:
                  - name
                  type: object
                maxItems: 16
                minItems: 1
                type: array
            required:
            - targetRefs
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    gateway.networking.k8s.io/policy: Direct
  name: routepolicies.snigate.io
spec:
  group: snigate.io
  names:
    kind: RoutePolicy
    plural: routepolicies
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.targetRefs[0].name
      name: Target
      type: string
    - jsonPath: .status.ancestors[0].conditions[0].reason
      name: Status
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        properties:
          spec:
            properties:
              allow:
                description: Client IPs or CIDRs to admit.
                items:
                  type: string
                minItems: 1
                nullable: true
                type: array
              deny:
                description: Client IPs or CIDRs to refuse; wins over allow.
                items:
                  type: string
                nullable: true
                type: array
              http:
                description: Where plain HTTP for the rule's names goes, and which of it.
                nullable: true
                properties:
                  destinations:
                    description: One is drawn by weight.
                    items:
                      properties:
                        deploymentConfig:
                          description: The backend's name.
                          maxLength: 253
                          minLength: 1
                          type: string
                        drain:
                          description: It gets no new connection, and its open ones go on.
                          nullable: true
                          type: boolean
                        port:
                          description: Dials the backend's hosts at this port.
                          maximum: 65535
                          minimum: 0
                          nullable: true
                          type: integer
                        standby:
                          description: It gets connections only while no other destination has an endpoint that works.
                          nullable: true
                          type: boolean
                        weight:
                          description: Its share is its weight over the sum. 0 means 100.
                          maximum: 100
                          minimum: 0
                          nullable: true
                          type: integer
                      required:
                      - deploymentConfig
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    minItems: 1
                    nullable: true
                    type: array
                  paths:
                    description: Prefixes such as /.well-known/acme-challenge/. Other requests get the redirect.
                    items:
                      type: string
                    minItems: 1
                    nullable: true
                    type: array
                  proxyProtocol:
                    description: 'Default: the backend''s.'
                    enum:
                    - v1
                    - v2
                    - none
                    nullable: true
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              httpPort:
                description: Passes plain HTTP for the rule's names to its destinations at this port.
                maximum: 65535
                minimum: 1
                nullable: true
                type: integer
              idleTimeout:
                description: Resets a connection that moves no byte for this long; 0s is never.
                nullable: true
                pattern: ^(([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|µs|ms|s|m|h))*$
                type: string
              maxConnections:
                description: Open at once. A rule's limit is held against all of its route's connections.
                minimum: 1
                nullable: true
                type: integer
              maxConnectionsPerClient:
                description: Open at once from one client. An IPv6 client is its /64.
                minimum: 1
                nullable: true
                type: integer
              maxRatePerClient:
                description: New connections a second from one client, with a burst of one second's worth. A file may also have a count over a duration, as in 400/10s.
                minimum: 1
                nullable: true
                type: integer
              refuse:
                description: Denies every client, in place of destinations, so that no wider match takes them.
                nullable: true
                type: boolean
              targetRefs:
                items:
                  properties:
                    group:
                      default: gateway.networking.k8s.io
                      enum:
                      - gateway.networking.k8s.io
                      type: string
                    kind:
                      default: TLSRoute
                      enum:
                      - TLSRoute
                      - TCPRoute
                      type: string
                    name:
                      maxLength: 253
                      minLength: 1
                      type: string
                    sectionName:
                      maxLength: 253
                      minLength: 1
                      type: string
                  required:
                  - name
                  type: object
                maxItems: 16
                minItems: 1
                type: array
            required:
            - targetRefs
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    gateway.networking.k8s.io/policy: Direct
  name: backendpolicies.snigate.io
spec:
  group: snigate.io
  names:
    kind: BackendPolicy
    plural: backendpolicies
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.targetRefs[0].name
      name: Target
      type: string
    - jsonPath: .status.ancestors[0].conditions[0].reason
      name: Status
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        properties:
          spec:
            properties:
              balance:
                description: 'How an endpoint is picked. Default: roundRobin.'
                enum:
                - roundRobin
                - leastConnections
                - sourceHash
                nullable: true
                type: string
              checksClient:
                description: The backend judges clients itself, so any way in may share it with a guarded name.
                nullable: true
                type: boolean
              checksHost:
                description: The backend refuses a request whose Host isn't its SNI, so guarded and open names may share it.
                nullable: true
                type: boolean
              connectTimeout:
                description: 'For one attempt. Default: 5s.'
                nullable: true
                pattern: ^(([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|µs|ms|s|m|h))*$
                type: string
              drain:
                description: Endpoints, as written or as resolved, that get no new connection.
                items:
                  type: string
                nullable: true
                type: array
              family:
                description: 'Dials only addresses of this family. Default: both.'
                enum:
                - ipv4
                - ipv6
                nullable: true
                type: string
              healthCheck:
                description: An active check of each endpoint. {} takes the defaults.
                nullable: true
                properties:
                  expect:
                    description: Text that the first 16 KiB of the body of an http or https check's answer must hold.
                    nullable: true
                    type: string
                  healthyThreshold:
                    description: 'Default: 2.'
                    maximum: 1000
                    minimum: 1
                    nullable: true
                    type: integer
                  interval:
                    description: 'Default: 5s.'
                    nullable: true
                    pattern: ^(([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|µs|ms|s|m|h))*$
                    type: string
                  lastResort:
                    description: 'Endpoints that fail the check get clients when no other is left. Default: false.'
                    nullable: true
                    type: boolean
                  path:
                    description: 'What an http or https check asks for. Default: /.'
                    nullable: true
                    type: string
                  port:
                    description: 'Default: the endpoint''s.'
                    maximum: 65535
                    minimum: 1
                    nullable: true
                    type: integer
                  protocol:
                    description: 'Default: tcp.'
                    enum:
                    - tcp
                    - tls
                    - http
                    - https
                    nullable: true
                    type: string
                  proxyProtocol:
                    description: 'false leaves the backend''s PROXY header out of the check. Default: true.'
                    nullable: true
                    type: boolean
                  serverName:
                    description: The SNI of a tls or https check, and the Host of an http or https one.
                    nullable: true
                    type: string
                  timeout:
                    description: 'Default: 2s.'
                    nullable: true
                    pattern: ^(([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|µs|ms|s|m|h))*$
                    type: string
                  unhealthyThreshold:
                    description: 'Default: 3.'
                    maximum: 1000
                    minimum: 1
                    nullable: true
                    type: integer
                type: object
              proxyProtocol:
                description: 'Sends the client''s address first. Default: none.'
                enum:
                - v1
                - v2
                - none
                nullable: true
                type: string
              quic:
                description: 'The endpoints take QUIC at the same port numbers. Default: false.'
                nullable: true
                type: boolean
              quicWithoutProxyProtocol:
                description: The backend does without clients' addresses over QUIC, which can't carry proxyProtocol's header.
                nullable: true
                type: boolean
              retryHello:
                description: 'Tries a hello at other endpoints if one closes without a byte. Default: true.'
                nullable: true
                type: boolean
              targetRefs:
                items:
                  properties:
                    group:
                      default: ''
                      enum:
                      - ''
                      type: string
                    kind:
                      default: Service
                      enum:
                      - Service
                      type: string
                    name:
                      maxLength: 253
                      minLength: 1
                      type: string
                    sectionName:
                      maxLength: 253
                      minLength: 1
                      type: string
                  required:
                  - name
                  type: object
                maxItems: 16
                minItems: 1
                type: array
              transparent:
                description: 'Dials from the client''s own address. Default: false.'
                nullable: true
                type: boolean
            required:
            - targetRefs
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            type: object
            x-kubernetes-preserve-unknown-fields: true
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
