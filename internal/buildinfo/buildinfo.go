// Package buildinfo gives a version to a binary that make did not build, so that
// --version and the build_info metric are never empty.
package buildinfo

import (
	"cmp"
	"runtime/debug"

	"github.com/prometheus/common/version"
)

// Fill sets the version that the linker left empty to the one that Go recorded: the
// commit's tag or pseudo-version, or "(devel)" outside a checkout. The revision has
// such a fallback already. Call it before anything reads the version.
func Fill() {
	var recorded string
	if info, ok := debug.ReadBuildInfo(); ok {
		recorded = info.Main.Version
	}
	version.Version = cmp.Or(version.Version, recorded, "(devel)")
}
