package capture

import (
	"bytes"
	"testing"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/node/snapshot"
	"proxyhealth_exporter/internal/read/kernel/nft"
)

func TestASnapshotHasTheSetsThatRulesName(t *testing.T) {
	n := lab.NewNamespace(t)
	n.Pipe(t, `create unused hash:ip
create inner hash:net
add inner 10.0.0.0/8 nomatch
create outer list:set
add outer inner
create filled hash:ip
create legacy hash:ip
`, lab.Tool(t, "ipset"), "restore")
	n.Pipe(t, `*raw
:unreached -
-A unreached -m set ! --match-set outer src -j SET --add-set filled src
COMMIT
`, "iptables-nft-restore")
	e := &Evidence{Snapshot: &snapshot.Snapshot{}, IPTables: map[ruleset.TableID]string{
		{Engine: ruleset.XTables, Name: "filter"}: "-P INPUT ACCEPT\n-A INPUT -m set --match-set legacy src -j DROP\n",
	}}
	must(0, n.Do(func() error {
		e.NFTables = must(nft.Save(t.Context()))
		return e.ReadIPSets(t.Context())
	}))
	var data bytes.Buffer
	must(0, e.Write(&data))
	find := must(readSnapshot(&data)).Saved.IPSet
	for name, want := range map[string]bool{"unused": false, "#0": false, "#2": true, "filled": true, "legacy": true} {
		if got := find(name); (got != nil) != want {
			t.Errorf("%s is %+v", name, got)
		}
	}
	if inner := find("inner"); inner == nil || !inner.Members[0].Except || *inner.Members[0].Bits != 8 {
		t.Errorf("the list's member is %+v", inner)
	}
}

func TestOlderFilesHaveOnlyKubeProxysSets(t *testing.T) {
	find := must(Load(t.Context(), Files{Snapshot: "../../lab/testdata/snapshots/v1-ipvs.tar.gz"})).Saved.IPSet
	set := find("KUBE-6-CLUSTER-IP")
	if set == nil || len(set.Members) == 0 || find(ruleset.IPSetNumber(*set.Index)) != set || find("other") != nil {
		t.Errorf("got %+v", set)
	}
	if must(Load(t.Context(), Files{Rules: []string{captures + "ipv4.iptables"}})).Saved.IPSet("other") != nil {
		t.Error("saved rules have a set")
	}
}
