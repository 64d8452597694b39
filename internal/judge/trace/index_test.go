package trace

import (
	"reflect"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/ruleset"
)

func TestAnExtendedIndexIsAFreshOne(t *testing.T) {
	rules := []string{
		"-d 10.1.0.1/32 -p tcp --dport 80 -j REDIRECT", "-j KUBE-SVC-A", "-d 10.2.0.0/16 -j RETURN", "-j LOG",
		"-p udp -m multiport --dports 53,54 -j REDIRECT", "-d 10.1.0.0/32 -p tcp --dport 80 -j REDIRECT",
		"-s 10.3.0.1/32 -j ACCEPT", "-d 10.4.0.0/16 -j KUBE-SERVICES", "-d 10.5.0.0/24 -j RETURN",
	}
	fresh := func(n int) (ruleset.TableID, *index) {
		table := tablesOf(t, withOneService("-A OTHER "+strings.Join(rules[:n], "\n-A OTHER "), ""))[0]
		return table.ID, New(dataplane.BackendOf(table.ID), testSite(), nil).indexOf(table.ID, table.Chains.Get("OTHER"), forProxy)
	}
	id, whole := fresh(len(rules))
	for n := 1; n < len(rules); n++ {
		_, start := fresh(n)
		if got := start.extended(id, whole.chain); !reflect.DeepEqual(got, whole) {
			t.Errorf("from %d rules: got %+v, want %+v", n, got, whole)
		}
		// The old index is compared with the new one afterwards.
		if _, was := fresh(n); !reflect.DeepEqual(start, was) {
			t.Errorf("the index of %d rules has changed to %+v", n, start)
		}
	}
}
