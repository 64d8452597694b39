package userns

import (
	"strings"
	"testing"
	"testing/fstest"
)

func TestRestriction(t *testing.T) {
	sysctls := func(apparmor, clone string) fstest.MapFS {
		return fstest.MapFS{
			"kernel/apparmor_restrict_unprivileged_userns": {Data: []byte(apparmor + "\n")},
			"kernel/unprivileged_userns_clone":             {Data: []byte(clone + "\n")},
			"user/max_user_namespaces":                     {Data: []byte("63000\n")},
		}
	}
	for want, machine := range map[string]fstest.MapFS{
		"sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0": sysctls("1", "1"),
		"sudo sysctl kernel.unprivileged_userns_clone=1":             sysctls("0", "0"),
		"a container must be privileged":                             sysctls("0", "1"),
	} {
		if got := Restriction(machine); !strings.Contains(got, want) {
			t.Errorf("got %q, want %q in it", got, want)
		}
	}
}
