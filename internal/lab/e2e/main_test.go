// Package e2e tests the exporter's binary from the outside, beside a real kube-proxy.
package e2e

import (
	"testing"

	"proxyhealth_exporter/internal/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }
