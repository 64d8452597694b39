package e2e

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
)

// The limit is that of a user namespace of the test's own, in which the command has no capabilities.
func TestWhereUserNamespacesAreRestricted(t *testing.T) {
	t.Parallel()
	self, err := os.Executable()
	must(t, err)
	const restrict = `echo 0 >/proc/sys/user/max_user_namespaces && exec setpriv --inh-caps=-all --ambient-caps=-all "$@"`
	for wayOut, command := range map[string][]string{
		"run this with sudo": {lab.ExporterBinary(t), "check", "--rules=../testdata/kube-proxy-1.36/nftables.nft"},
		"make demo":          {"env", "--unset=" + lab.IsolatedEnv, self, "-test.run=^$"},
	} {
		args := append([]string{"--map-user=1000", "--map-group=1000", "--keep-caps", "sh", "-c", restrict, "sh"}, command...)
		out, err := exec.CommandContext(t.Context(), "unshare", args...).CombinedOutput()
		if err == nil || !strings.Contains(string(out), "user namespaces are restricted") || !strings.Contains(string(out), wayOut) {
			t.Errorf("%v ends with %v:\n%s", command, err, out)
		}
	}
}
