# Printed by `snigate crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: routes.networks.blanketops.dev
spec:
  group: networks.blanketops.dev
  names:
    kind: Route
    plural: routes
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.contract.host
      name: Host
      type: string
    - jsonPath: .spec.contract.serviceUnitRef.name
      name: Service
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
              contract:
                properties:
                  enabled:
                    description: True unless set.
                    nullable: true
                    type: boolean
                  host:
                    description: The host that the Route exposes.
                    maxLength: 253
                    pattern: ^([a-zA-Z0-9]([-a-zA-Z0-9]{0,61}[a-zA-Z0-9])?\.)+[a-zA-Z]([-a-zA-Z0-9]{0,61}[a-zA-Z0-9])?\.?$
                    type: string
                  path:
                    description: Only / can be honoured.
                    nullable: true
                    type: string
                  runtime:
                    description: Ignored.
                    nullable: true
                    type: string
                  serviceUnitRef:
                    description: The DeploymentConfig or, in a cluster, the Service in this namespace, reached at its port named https or tls, else its first.
                    properties:
                      name:
                        maxLength: 253
                        minLength: 1
                        type: string
                    required:
                    - name
                    type: object
                  tlsEnabled:
                    description: True unless set.
                    nullable: true
                    type: boolean
                required:
                - host
                - serviceUnitRef
                type: object
            required:
            - contract
            type: object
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
  name: domains.networks.blanketops.dev
spec:
  group: networks.blanketops.dev
  names:
    kind: Domain
    plural: domains
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.contract.host
      name: Host
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.expiresAt
      name: Expires
      type: string
    - jsonPath: .status.message
      name: Message
      priority: 1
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
              contract:
                properties:
                  host:
                    description: The fully qualified name that gets a certificate and a mapping.
                    maxLength: 253
                    pattern: ^([a-zA-Z0-9]([-a-zA-Z0-9]{0,61}[a-zA-Z0-9])?\.)+[a-zA-Z]([-a-zA-Z0-9]{0,61}[a-zA-Z0-9])?\.?$
                    type: string
                  mtls:
                    nullable: true
                    properties:
                      enforced:
                        description: Traffic goes only to endpoints that demand a client certificate.
                        nullable: true
                        type: boolean
                    type: object
                  renewBefore:
                    description: How long before expiry a custom certificate is renewed, such as 720h.
                    nullable: true
                    pattern: ^(([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|µs|ms|s|m|h))*$
                    type: string
                  routeRef:
                    description: The Route, or else the TLSRoute, in this namespace that owns the Domain.
                    properties:
                      name:
                        maxLength: 253
                        minLength: 1
                        type: string
                    required:
                    - name
                    type: object
                  tlsStrategy:
                    description: Whether it shares the platform's wildcard certificate, or gets its own.
                    enum:
                    - platform
                    - custom
                    type: string
                required:
                - host
                - routeRef
                - tlsStrategy
                type: object
            required:
            - contract
            type: object
          status:
            properties:
              certIssued:
                type: boolean
              certificateRef:
                nullable: true
                properties:
                  name:
                    type: string
                  namespace:
                    type: string
                required:
                - name
                - namespace
                type: object
              claimedHost:
                description: 'snigate''s own: the host that has been granted to the Domain.'
                nullable: true
                type: string
              conditions:
                items:
                  properties:
                    lastTransitionTime:
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      format: int64
                      nullable: true
                      type: integer
                    reason:
                      type: string
                    status:
                      description: '`True` or `False`.'
                      type: string
                    type:
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  type: object
                type: array
              contract:
                description: The same again, since other definitions of Domain keep only this and the conditions.
                properties:
                  certIssued:
                    type: boolean
                  certificateRef:
                    nullable: true
                    properties:
                      name:
                        type: string
                      namespace:
                        type: string
                    required:
                    - name
                    - namespace
                    type: object
                  claimedHost:
                    description: 'snigate''s own: the host that has been granted to the Domain.'
                    nullable: true
                    type: string
                  conditions:
                    items:
                      properties:
                        lastTransitionTime:
                          type: string
                        message:
                          type: string
                        observedGeneration:
                          format: int64
                          nullable: true
                          type: integer
                        reason:
                          type: string
                        status:
                          description: '`True` or `False`.'
                          type: string
                        type:
                          type: string
                      required:
                      - type
                      - status
                      - reason
                      - message
                      - lastTransitionTime
                      type: object
                    type: array
                  domainMappingRef:
                    nullable: true
                    properties:
                      name:
                        type: string
                      namespace:
                        type: string
                    required:
                    - name
                    - namespace
                    type: object
                  domainReady:
                    type: boolean
                  expiresAt:
                    description: 'snigate''s own: when the stored certificate expires.'
                    nullable: true
                    type: string
                  message:
                    type: string
                  phase:
                    enum:
                    - Pending
                    - Provisioning
                    - Ready
                    - Failed
                    type: string
                  tlsStatus:
                    enum:
                    - Disabled
                    - Provisioning
                    - Active
                    - Failed
                    type: string
                type: object
              domainMappingRef:
                nullable: true
                properties:
                  name:
                    type: string
                  namespace:
                    type: string
                required:
                - name
                - namespace
                type: object
              domainReady:
                type: boolean
              expiresAt:
                description: 'snigate''s own: when the stored certificate expires.'
                nullable: true
                type: string
              message:
                type: string
              phase:
                enum:
                - Pending
                - Provisioning
                - Ready
                - Failed
                type: string
              tlsStatus:
                enum:
                - Disabled
                - Provisioning
                - Active
                - Failed
                type: string
            required:
            - contract
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
