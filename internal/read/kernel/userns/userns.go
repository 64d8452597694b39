// Package userns says why a program that is not root got no user namespace that works, and what to do about it.
package userns

import (
	"fmt"
	"io/fs"
	"strings"
)

// Restriction names what keeps unprivileged programs from user namespaces, and how to lift it. sysctls is /proc/sys.
// Ask it only after a refusal.
func Restriction(sysctls fs.FS) string {
	for _, s := range []struct{ name, restricted, allowed string }{
		// The namespace is made, and then has no capabilities:
		// https://ubuntu.com/blog/ubuntu-23-10-restricted-unprivileged-user-namespaces
		{"kernel.apparmor_restrict_unprivileged_userns", "1", "0"},
		{"kernel.unprivileged_userns_clone", "0", "1"},
		{"user.max_user_namespaces", "0", "1000"},
	} {
		value, _ := fs.ReadFile(sysctls, strings.ReplaceAll(s.name, ".", "/")) // most kernels lack the first two
		if strings.TrimSpace(string(value)) == s.restricted {
			return fmt.Sprintf("user namespaces are restricted here (%[1]s is %[2]s; `sudo sysctl %[1]s=%[3]s` lifts that "+
				"for every user, until the next boot)", s.name, s.restricted, s.allowed)
		}
	}
	return "namespaces are not allowed here (a container must be privileged to make them)"
}
