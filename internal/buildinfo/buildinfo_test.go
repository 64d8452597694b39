package buildinfo

import (
	"testing"

	"github.com/prometheus/common/version"
)

func TestFill(t *testing.T) {
	if Fill(); version.Version == "" {
		t.Error("the version is empty")
	}
	version.Version = "1.2.3"
	if Fill(); version.Version != "1.2.3" {
		t.Errorf("the linker's version became %q", version.Version)
	}
}
