package legacy

import (
	"context"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/cow"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/iptsave"
	"proxyhealth_exporter/internal/show/ruletext"
)

// The tests use the process's own namespace, which lab.Main made, since /proc/net shows no other.
func TestMain(m *testing.M) { lab.Main(m) }

func TestEveryTableThatCanStopAPacketIsRead(t *testing.T) {
	p := newPoller(t)
	restore(t, inet.IPv6, "*raw\nCOMMIT\n*mangle\nCOMMIT\n*nat\nCOMMIT\n*filter\n:FORWARD ACCEPT [0:0]\nCOMMIT\n")
	for _, step := range []struct {
		command string
		want    []string
	}{
		{"-t filter -A INPUT -i lo -j ACCEPT", nil},
		{"-t raw -N EMPTY", nil},
		{"-t filter -P FORWARD DROP", []string{"filter"}},
		{"-t mangle -A PREROUTING -j MARK --set-mark 1", []string{"filter", "mangle"}},
		{"-t raw -A PREROUTING -s 2001:db8::1 -j DROP", []string{"filter", "mangle", "raw"}},
	} {
		run(t, "", "ip6tables-legacy", strings.Fields(step.command)...)
		var got []string
		for _, table := range read(t, p, inet.IPv6) {
			got = append(got, table.ID.Name)
		}
		if !slices.Equal(got, step.want) {
			t.Errorf("after %s: got the tables %q, want %q", step.command, got, step.want)
		}
	}
}

// everyShape has each kind of test and target that is decoded, in IPv4. [inFamily] makes IPv6 of it.
const everyShape = `*nat
:KUBE-SERVICES - [0:0]
:KUBE-SEP-A - [0:0]
:EMPTY - [0:0]
-A PREROUTING -m comment --comment "a \"quoted\" one" -j KUBE-SERVICES
-A OUTPUT ! -d 10.1.0.0/16 -m addrtype --dst-type LOCAL -g KUBE-SERVICES
-A POSTROUTING -m mark ! --mark 0x4000/0x4000 -j RETURN
-A POSTROUTING -j MARK --set-xmark 0x4000/0x0
-A POSTROUTING ! -o cni0 -j MASQUERADE --random-fully
-A KUBE-SERVICES -d 10.1.0.1 -p tcp -m comment --comment "default/web cluster IP" -m tcp --dport 80 -j KUBE-SEP-A
-A KUBE-SERVICES -p udp -m udp ! --dport 53:54 -m statistic --mode random --probability 0.25 -j KUBE-SEP-A
-A KUBE-SERVICES -p sctp -m sctp --dport 9 -m recent --name KUBE-SEP-A --rcheck --seconds 60 --reap -j KUBE-SEP-A
-A KUBE-SERVICES -p tcp -m multiport --dports 1,5:7 -j REDIRECT --to-ports 15001
-A KUBE-SERVICES ! -s 10.1.0.0/16 ! -p udp
-A KUBE-SERVICES -j EMPTY
-A KUBE-SEP-A -p tcp -m recent --name KUBE-SEP-A --set -m tcp -j DNAT --to-destination ENDPOINT
COMMIT
*filter
:FORWARD DROP [0:0]
:ZONE - [0:0]
:ONE-POD - [0:0]
-A INPUT -p esp -j ACCEPT
-A INPUT ! -p esp -i eth0 -j ZONE
-A FORWARD -i cali+ -j ONE-POD
-A FORWARD -m conntrack --ctstate RELATED,ESTABLISHED,DNAT -j ACCEPT
-A FORWARD -m iprange --src-range 10.1.0.1-10.1.0.9 -j DROP
-A ZONE -m limit --limit 1/min -j LOG
-A ZONE -j REJECT
-A ONE-POD -j DROP
COMMIT
`

func inFamily(f inet.Family, rules string) string {
	if f == inet.IPv4 {
		return strings.ReplaceAll(rules, "ENDPOINT", "10.2.0.1:8080")
	}
	return strings.NewReplacer("ENDPOINT", "[fd00::1]:8080", "10.1.0.", "fd01::", "/16", "/64").Replace(rules)
}

func TestTheKernelsFormMeansWhatItsTextDoes(t *testing.T) {
	for _, f := range inet.Families() {
		p := newPoller(t)
		restore(t, f, inFamily(f, everyShape))
		compared := 0
		for _, got := range read(t, p, f) {
			lines, err := p.Listing(t.Context(), got.ID)
			must(t, err)
			listing, err := iptsave.ParseListing(lines)
			must(t, err)
			want, err := listing.Table(got.ID, nil)
			must(t, err)
			var wantText ruletext.Saved
			listing.AddText(got.ID, &wantText)
			if got.Chains.Len() != want.Chains.Len() {
				t.Errorf("%v has %d chains, want %d", got.ID, got.Chains.Len(), want.Chains.Len())
			}
			gotBook, wantBook := ruletext.NewBook(p.Text()), ruletext.NewBook(&wantText)
			for name, w := range want.Chains.All() {
				g := got.Chains.Get(name)
				if g == nil || !reflect.DeepEqual(g.Base, w.Base) || len(g.Rules) != len(w.Rules) {
					t.Fatalf("%v: got %+v, want %+v", got.ID, g, w)
				}
				for i, rule := range w.Rules {
					line := wantBook.Text(t.Context(), w.Ref(got.ID, i+1))
					if rule.Sum = g.Rules[i].Sum; !reflect.DeepEqual(g.Rules[i], rule) {
						t.Errorf("%s:\n got %#v\nwant %#v", line, g.Rules[i], rule)
					}
					if text := gotBook.Text(t.Context(), g.Ref(got.ID, i+1)); text != line {
						t.Errorf("%s is worded as %s", line, text)
					}
					compared++
				}
			}
		}
		if want := strings.Count(everyShape, "\n-A") - 1; compared < want { // one pod's chain is not kept
			t.Errorf("%d %v rules were compared, want %d", compared, f, want)
		}
	}
}

func TestOnlyAChangedChainIsNew(t *testing.T) {
	const f = inet.IPv4
	p := newPoller(t)
	restore(t, f, inFamily(f, everyShape))
	nat := func() *ruleset.Table {
		tables := read(t, p, f)
		return tables[slices.IndexFunc(tables, func(t *ruleset.Table) bool { return t.ID.Name == "nat" })]
	}
	before := nat()
	// This moves every other chain.
	run(t, "", "iptables-legacy", "-t", "nat", "-I", "PREROUTING", "-j", "ACCEPT")
	var changed []string
	cow.Diff(before.Chains, nat().Chains, func(name string, _, _ *ruleset.Chain) { changed = append(changed, name) })
	if !slices.Equal(changed, []string{"PREROUTING"}) {
		t.Errorf("%q changed", changed)
	}
}

// wrapIPTables runs a script ahead of each listing.
func wrapIPTables(t *testing.T, script string) {
	dir, program := t.TempDir(), lab.Tool(t, "iptables-legacy")
	lab.WriteScript(t, filepath.Join(dir, "iptables-legacy"),
		fmt.Sprintf("#!/bin/sh\nIPTABLES=%s\n[ \"$1\" = --version ] || { %s; }\nexec $IPTABLES \"$@\"\n", program, script))
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
}

func TestARuleThatMovesDuringTheListingKeepsItsOwnText(t *testing.T) {
	const f = inet.IPv4
	const commented = "KUBE-SERVICES -d 10.1.0.1/32 -p tcp " +
		"-m comment --comment \"default/web cluster IP\" -m tcp --dport 80 -j KUBE-SEP-A"
	p := newPoller(t)
	restore(t, f, inFamily(f, everyShape))
	wrapIPTables(t, "$IPTABLES -t nat -D "+commented+"; $IPTABLES -t nat -A "+commented+
		"; $IPTABLES -t nat -R KUBE-SERVICES 1 -j ACCEPT")
	for _, table := range read(t, p, f) {
		if c := table.Chains.Get("KUBE-SERVICES"); c != nil {
			got, err := p.Text().Chain(t.Context(), table.ID, c.Name)
			if want := (ruletext.Chain{c.Rules[0].Sum: "-A " + commented}); err != nil || !maps.Equal(got, want) {
				t.Errorf("got %v, %v; want %v", got, err, want)
			}
			return
		}
	}
	t.Fatal("no table has the chain")
}

func TestAChildThatMisbehavesIsEnded(t *testing.T) {
	restore(t, inet.IPv4, "*filter\nCOMMIT\n")
	for script, want := range map[string]string{
		"sleep 600": "deadline", "echo no such thing; exit": "not a table's", "exit 0": "not a table's",
		"timeout 20 yes -- -A x": "bytes of output",
	} {
		t.Run(script, func(t *testing.T) {
			wrapIPTables(t, script)
			p, ctx := newPoller(t), t.Context()
			if want == "deadline" {
				var cancel context.CancelFunc
				ctx, cancel = context.WithTimeout(ctx, time.Second)
				defer cancel()
			}
			if _, err := p.Listing(ctx, ruleset.TableID{Name: "filter"}); !strings.Contains(fmt.Sprint(err), want) {
				t.Errorf("got %v, want %q", err, want)
			}
			// The turn comes back only when the child is gone.
			must(t, p.lister.acquire(t.Context()))
			p.lister.release()
		})
	}
}

// newPoller returns one that reads whenever it is asked.
func newPoller(t *testing.T) *Poller {
	p := New(time.Second, t.TempDir(), nil)
	p.MaxRest = tick
	t.Cleanup(p.lister.close)
	return p
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func restore(t testing.TB, f inet.Family, rules string) {
	t.Helper()
	run(t, rules, abiOf(f).program+"-restore")
}

func read(t *testing.T, p *Poller, f inet.Family) []*ruleset.Table {
	t.Helper()
	if err := p.loops[f].Once(t.Context()).Err; err != nil {
		t.Fatal(err)
	}
	return p.Snapshot(f).Tables
}

func run(t testing.TB, stdin, program string, args ...string) {
	t.Helper()
	if !lab.Isolated() {
		t.Fatal("this is the machine's own namespace")
	}
	cmd := exec.Command(lab.Tool(t, program), args...)
	cmd.Stdin, cmd.Env = strings.NewReader(stdin), []string{"XTABLES_LOCKFILE=/run/xtables.lock"}
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %v: %s", cmd, err, out)
	}
}
