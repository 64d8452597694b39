package command

import (
	"regexp"
	"strings"
	"testing"
)

func TestTheRuleForTheServiceRange(t *testing.T) {
	const pod = "10.244.2.240"
	rules, objects := captured(t, "nftables.nft"), captured(t, "objects.json")
	run := func(name, rules, objects string, code int, pattern string) {
		t.Helper()
		args := []string{"--rules", save(t, rules)}
		if objects != "" {
			args = append(args, "--objects", save(t, objects))
		}
		if gotCode, got := check(t, args...); gotCode != code || !regexp.MustCompile(pattern).MatchString(got) {
			t.Errorf("%s: exit %d, want %d with %q:\n%.1500s", name, gotCode, code, pattern, got)
		}
	}
	for _, address := range []string{"10.96.250.250", "10.96.0.1"} {
		moved := strings.NewReplacer(pod+" ", address+" ", pod+`"`, address+`"`).Replace
		warning := `(?s)IPv4 is (correct|sound).*` + address + `:8053 of default/zoo-31 is in the Service range.*\[unreachable_endpoint\]`
		run(address, moved(rules), moved(objects), InSync, warning)
		run(address+", with no objects", moved(rules), "", InSync, warning)
	}

	// The same rule is damage, or a ServiceCIDR that should not be, where it stops real pods.
	overlapping := edit(t, rules, `ip daddr 10.96.0.0/16 drop`, "ip daddr { 10.96.0.0/16, 192.0.2.0/24, 10.244.0.0/14 } drop")
	managed := edit(t, objects, `"kubernetes.io/service-name"`, `"endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io", $0`)
	managed = edit(t, managed, `"clusterIP":`, `"selector": {"a": "b"}, $0`)
	run("pods in the range", overlapping, managed, Mismatch, `cluster-ips-check .*\[forward\]`)
}
