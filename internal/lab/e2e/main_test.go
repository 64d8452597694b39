// Package e2e tests the exporter's binary from the outside, beside a real kube-proxy and API server.
//
// A test builds a node with package lab, breaks something or leaves it alone, and checks what the exporter says. Many
// also make real connections, since a verdict is right only if it agrees with those. docs/testing.md says how to run
// them.
package e2e

import (
	"testing"

	"proxyhealth_exporter/internal/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }
