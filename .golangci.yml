version: "2"

run:
  build-tags: [cluster, soak, vm]

linters:
  default: standard
  enable:
    - bidichk
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errname
    - errorlint
    - exhaustive
    - gocheckcompilerdirectives
    - gochecknoinits
    - gocritic
    - intrange
    - makezero
    - misspell
    - modernize
    - nilerr
    - nilnesserr
    - nolintlint
    - nosprintfhostport
    - predeclared
    - reassign
    - revive
    - sloglint
    - unconvert
    - unparam
    - usestdlibvars
    - wastedassign
  settings:
    depguard:
      rules:
        small-binary:
          deny:
            - pkg: k8s.io/client-go/kubernetes
              desc: it compiles in every API group; use k8s.io/client-go/rest
            - pkg: k8s.io/client-go/informers
              desc: it compiles in every API group; use k8s.io/client-go/tools/cache
    exhaustive:
      default-signifies-exhaustive: true
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets:
      - std-error-handling # Close, Flush and printing
    rules:
      # Methods that only satisfy an interface need no comment.
      - linters: [revive]
        text: "exported method .*\\.(Collect|Describe|ServeHTTP) should have comment"

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [proxyhealth_exporter]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
