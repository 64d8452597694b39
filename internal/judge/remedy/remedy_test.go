package remedy

import (
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"proxyhealth_exporter/internal/judge/compare"
	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/verdict"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/node/snapshot"
	"proxyhealth_exporter/internal/read/kubeproxy"
	"proxyhealth_exporter/internal/show/report"
)

func TestALeftoverIsRemovedOnlyWhenItSurelyIsOne(t *testing.T) {
	const nft, legacy, ipvs = dataplane.BackendNFTables, dataplane.BackendLegacy, dataplane.BackendIPVS
	for name, c := range map[string]struct {
		mode                    service.Mode
		leftover                dataplane.Backend
		api, inUseWrong, remove bool
	}{
		"kube-proxy names the other mode":      {mode: service.ModeIPTables, leftover: nft, inUseWrong: true, remove: true},
		"kube-proxy names the leftover's mode": {mode: service.ModeNFTables, leftover: nft, api: true},
		"the other ruleset is wholly right":    {leftover: nft, api: true, remove: true},
		"both are wrong":                       {leftover: nft, api: true, inUseWrong: true},
		"nothing is known":                     {leftover: nft},
		"IPVS may serve other programs":        {mode: service.ModeIPTables, leftover: ipvs, api: true},
	} {
		r := &report.Report{}
		r.KubeProxy.Proxy.Mode = c.mode
		f := &r.Families[0]
		f.Ground, f.Judged = verdict.Overdue, legacy
		f.Wrong = []*compare.Mismatch{{Diff: service.Diff{Reason: service.Shadowed}, Leftover: c.leftover}}
		if c.api {
			f.Evidence = []verdict.Evidence{verdict.FromAPI}
		}
		if c.inUseWrong {
			f.Wrong = append(f.Wrong, &compare.Mismatch{Diff: service.Diff{Reason: service.MissingEndpoint}})
		}
		var want []string
		if c.remove {
			want = append(want, "iptables-legacy --wait -t nat -S KUBE-SERVICES >/dev/null && nft delete table ip kube-proxy")
		}
		if c.inUseWrong {
			want = append(want, "kubectl -n kube-system delete pod -l k8s-app=kube-proxy --field-selector spec.nodeName=NODE")
		}
		if got := For(r, f).Commands; !slices.Equal(got, want) {
			t.Errorf("%s: got %q, want %q", name, got, want)
		}
	}
}

func TestOnlySomeVersionsKeepChains(t *testing.T) {
	const name = "endpoint-AAAAAAAA-shop/cart/tcp/__10.0.0.1/80"
	table := &ruleset.Table{ID: dataplane.BackendNFTables.Tables(inet.IPv4)[0]}
	chains := table.Chains.Edit()
	chains.Put(&ruleset.Chain{Name: name, Rules: []ruleset.Rule{{Action: ruleset.Drop}}})
	table.Chains = chains.Freeze()
	rules := []snapshot.Rules{{Snapshot: ruleset.Snapshot{Tables: []*ruleset.Table{table}}}}

	for minor, keeps := range map[int]bool{32: false, 33: true, 35: true, 36: false, 38: false} {
		s := &snapshot.Snapshot{Rules: inet.PerFamily[[]snapshot.Rules]{rules, nil}, Saved: &snapshot.Saved{}}
		s.KubeProxy.Proxy.Version.Minor = minor
		r := report.New(s, verdict.NewJudge(verdict.Settings{}).Next(s, nil))
		f := &r.Families[inet.IPv4]
		f.Ground = verdict.Overdue
		f.Wrong = []*compare.Mismatch{{Owner: service.Owner{Service: service.Name{Namespace: "shop", Name: "cart"}}}}
		plan := For(r, f)
		if helps := plan.RestartHelps(); helps == nil || *helps == keeps || strings.Contains(plan.Commands[0], name) != keeps {
			t.Errorf("1.%d: got %+v", minor, plan)
		}
	}
}

func TestFailingWritesThatHaveAnotherFinding(t *testing.T) {
	table := &ruleset.Table{ID: dataplane.BackendNFTables.Tables(inet.IPv6)[0], Dormant: true}
	rules := []snapshot.Rules{{Snapshot: ruleset.Snapshot{Tables: []*ruleset.Table{table}}}}
	s := &snapshot.Snapshot{Rules: inet.PerFamily[[]snapshot.Rules]{nil, rules}, Saved: &snapshot.Saved{}}
	s.KubeProxy.Families[inet.IPv6] = &kubeproxy.Signals{LastQueued: time.Now(), Failures: 1}
	r := report.New(s, verdict.NewJudge(verdict.Settings{}).Next(s, nil))
	v4, v6 := &r.Families[inet.IPv4], &r.Families[inet.IPv6]
	v4.Ground, v6.Ground = verdict.Overdue, verdict.Damaged
	v4.Wrong = []*compare.Mismatch{{HealthCode: http.StatusServiceUnavailable}}

	if plan := For(r, v4); *plan.RestartHelps() || len(plan.Commands) != 1 || !strings.Contains(plan.Commands[0], " logs ") {
		t.Errorf("a health check that fails for the other family: %+v", plan)
	}
	// kube-proxy doesn't try again when its first sync fails, so it needs the restart.
	if got := For(r, v6).Commands; len(got) != 2 || got[0] != "nft add table ip6 kube-proxy" || !strings.Contains(got[1], " delete ") {
		t.Errorf("a dormant table: %q", got)
	}
}
