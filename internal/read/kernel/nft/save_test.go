package nft

import (
	"bytes"
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"

	"proxyhealth_exporter/internal/node/inet"
)

func saveAndReplay(t *testing.T) (string, *Replayed) {
	t.Helper()
	saved, err := Save(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	var lines bytes.Buffer
	if _, err := saved.WriteTo(&lines); err != nil || int64(lines.Len()) != saved.Size() {
		t.Fatalf("wrote %d bytes of %d: %v", lines.Len(), saved.Size(), err)
	}
	replayed, err := Replay(bytes.NewReader(lines.Bytes()))
	if err != nil {
		t.Fatal(err)
	}
	return lines.String(), replayed
}

func TestReplayGivesWhatTheKernelGives(t *testing.T) {
	load(t, "flush ruleset")
	loadCapture(t, inet.IPv4)
	loadCapture(t, inet.IPv6)
	must(t, "", "nft", "-f", "../../../lab/testdata/kube-proxy-1.36/nftables.nft")
	load(t, `table inet other {
		set clients { type ipv4_addr; flags dynamic; elements = { 203.0.113.7 }; }
		set ranges { type ipv4_addr; flags interval; elements = { 10.0.0.0/8 }; }
		chain far { ip daddr @ranges tcp dport { 80, 90-99 } dnat ip to 10.1.1.1; }
		chain hooked { type nat hook output priority -100; jump far; }
	}`)
	lines, replayed := saveAndReplay(t)
	tables, err := readTables(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(describe(tables), describe(replayed.Tables)); diff != "" || len(tables) < 7 {
		t.Fatalf("of %d tables, the replay (+) differs from the kernel (-):\n%s", len(tables), diff)
	}
	if strings.Count(lines, `"name":"clients"`) != 1 {
		t.Error("the elements of a dynamic set were saved, or the set was not")
	}

	text, err := NewText(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	defer text.Close()
	for _, table := range tables {
		for name, c := range table.Chains.All() {
			want, _ := text.Chain(t.Context(), table.ID, name)
			got, _ := replayed.Chain(t.Context(), table.ID, name)
			for _, r := range c.Rules {
				if got[r.Sum] != want[r.Sum] || got[r.Sum] == "" {
					t.Fatalf("%s: got %q, want %q", name, got[r.Sum], want[r.Sum])
				}
			}
		}
	}
}

// Each commit gives one port to the same few of many chains, so a copy that mixes generations shows two.
func TestSaveIsOneGenerationOfABusyNode(t *testing.T) {
	const chains, touched = 2000, 20
	rewrite := func(n, port int) string {
		var script strings.Builder
		for i := range n {
			fmt.Fprintf(&script, "add chain ip kube-proxy s/%[1]d; flush chain ip kube-proxy s/%[1]d; "+
				"add rule ip kube-proxy s/%[1]d tcp dport %d drop\n", i, port)
		}
		return script.String()
	}
	load(t, "flush ruleset; add table ip kube-proxy")
	for n := 0; n < chains; n += 200 {
		load(t, strings.ReplaceAll(rewrite(200, 1), "s/", fmt.Sprint("s", n, "/")))
	}
	load(t, rewrite(touched, 1))

	ctx, stop := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	defer func() { stop(); wg.Wait() }()
	wg.Go(func() {
		for port := 2; ctx.Err() == nil; port++ {
			if out, err := try(t, rewrite(touched, port), "nft", "-f", "-"); err != nil {
				t.Errorf("%v: %s", err, out)
				return
			}
		}
	})
	for range 3 {
		_, replayed := saveAndReplay(t)
		all := replayed.Tables[0].Chains
		if all.Len() != chains+touched {
			t.Fatalf("got %d chains", all.Len())
		}
		for i := range touched {
			first, c := all.Get("s/0"), all.Get(fmt.Sprint("s/", i))
			if len(c.Rules) != 1 || describeRule(c.Rules[0]) != describeRule(first.Rules[0]) {
				t.Fatalf("chain %d has %+v, and chain 0 has %+v", i, c.Rules, first.Rules)
			}
		}
	}
}
