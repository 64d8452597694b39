package nft

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/lab/gen"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

// The tests share the namespace that lab.Main gives the process, so they run one at a time.
func TestMain(m *testing.M) { lab.Main(m) }

func try(t testing.TB, stdin, program string, args ...string) (string, error) {
	cmd := exec.CommandContext(t.Context(), lab.Tool(t, program), args...)
	cmd.Stdin = strings.NewReader(stdin)
	out, err := cmd.CombinedOutput()
	return string(out), err
}

func must(t testing.TB, stdin, program string, args ...string) string {
	t.Helper()
	out, err := try(t, stdin, program, args...)
	if err != nil {
		t.Fatalf("%s: %v\n%s", program, err, out)
	}
	return out
}

func load(t testing.TB, script string) { t.Helper(); must(t, script, "nft", "-f", "-") }

// start runs a mirror, and calls each for every snapshot that it publishes.
func start(t *testing.T, queue int, each func(ruleset.Snapshot)) *Mirror {
	var m *Mirror
	m = New(time.Second, slog.New(slog.DiscardHandler), func() {
		if each != nil {
			each(m.Snapshot(inet.IPv4))
		}
	})
	m.queue = queue
	ctx, cancel := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	wg.Go(func() { m.Run(ctx) })
	t.Cleanup(func() { cancel(); wg.Wait() })
	return m
}

// current waits for a snapshot that is newer than the call.
func current(t *testing.T, m *Mirror) ruleset.Snapshot {
	t.Helper()
	now := time.Now()
	load(t, "add table ip nudge; delete table ip nudge")
	for deadline := now.Add(lab.Patience); time.Now().Before(deadline); time.Sleep(2 * time.Millisecond) {
		if s := m.Snapshot(inet.IPv4); s.Status.AsOf.After(now) {
			return s
		}
	}
	t.Fatalf("the mirror never caught up: %v", m.Snapshot(inet.IPv4).Status.Err)
	return ruleset.Snapshot{}
}

func describeAction(a ruleset.Action) string {
	switch a := a.(type) {
	case ruleset.DNAT:
		return "DNAT " + netip.AddrPort(a).String()
	case *ruleset.Dispatch:
		return fmt.Sprintf("Dispatch %d%s", a.Fields, describeRef(a.Set))
	case *ruleset.Pick:
		return fmt.Sprint("Pick ", a.Modulus, describeRef(a.Set))
	}
	return strings.TrimPrefix(fmt.Sprintf("%T %v", a, a), "ruleset.")
}

func describeRef(ref ruleset.SetRef) string {
	if ref.Inline != nil {
		return describeSet(ref.Inline)
	}
	return " @" + ref.Name
}

func describeSet(s *ruleset.Set) string {
	var elements []string
	for e := range s.Elements() {
		elements = append(elements, fmt.Sprintf("%x %s", e.ID(), describeAction(e.Action)))
	}
	slices.Sort(elements)
	return fmt.Sprint(" ", s.Interval, s.Timeout, elements)
}

func describeRule(r ruleset.Rule) string {
	var parts []string
	for _, term := range r.Terms {
		switch term := term.(type) {
		case *ruleset.InSet:
			parts = append(parts, fmt.Sprintf("InSet %t %d%s", term.Not, term.Fields, describeRef(term.Set)))
		case ruleset.AddrIn:
			parts = append(parts, fmt.Sprintf("AddrIn{%v %d %t}", term.Prefix(), term.Side, term.Not))
		default:
			parts = append(parts, strings.TrimPrefix(fmt.Sprintf("%T%v", term, term), "ruleset."))
		}
	}
	return strings.Join(append(parts, describeAction(r.Action)), "; ")
}

// describe renders everything in some tables, by chain and set.
func describe(tables []*ruleset.Table) map[string]string {
	all := map[string]string{}
	for _, table := range tables {
		for name, c := range table.Chains.All() {
			lines := []string{fmt.Sprint(table.Dormant, c.Base, c.Handles.Rules())}
			for _, r := range c.Rules {
				lines = append(lines, fmt.Sprintf("%x %s", r.Sum, describeRule(r)))
			}
			all[fmt.Sprint(table.ID, " chain ", name)] = strings.Join(lines, "\n")
		}
		for name, s := range table.Sets.All() {
			all[fmt.Sprint(table.ID, " set ", name)] = describeSet(s)
		}
	}
	return all
}

// readTables returns the tables of the calling thread's network namespace.
func readTables(ctx context.Context) ([]*ruleset.Table, error) {
	c, err := connect(ctx, &tally{}, nil, defaultQueue)
	if err != nil {
		return nil, err
	}
	defer c.close()
	if _, err := c.dump(); err != nil {
		return nil, err
	}
	return c.freeze(), nil
}

func assertEqualsDump(t *testing.T, m *Mirror, context string) {
	t.Helper()
	got := current(t, m)
	fresh, err := readTables(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(describe(fresh), describe(got.Tables)); diff != "" {
		t.Fatalf("after %s the mirror (+) differs from a fresh dump (-):\n%s", context, diff)
	}
}

// randomCommand returns a change that may well be refused, which is one more case.
func randomCommand(r *rand.Rand, handles func(chain string) []uint64) string {
	i := r.IntN(5)
	chain, later := fmt.Sprint("c", i), fmt.Sprint("c", i+1+r.IntN(2))
	addr := func() string { return fmt.Sprint("10.0.0.", 1+r.IntN(12)) }
	rule := [...]string{
		"ip daddr " + addr() + " tcp dport 80 counter drop",
		"ip saddr { " + addr() + ", 10.1.0.0/16 } reject",
		"numgen random mod 2 vmap { 0 : goto " + later + ", 1 : drop }",
		"meta l4proto tcp dnat ip to numgen random mod 1 map { 0 : " + addr() + " . 80 }",
		"ip daddr . meta l4proto . th dport vmap @m",
		"jump " + later,
	}[r.IntN(6)]
	handle := uint64(1)
	if all := handles(chain); len(all) > 0 {
		handle = all[r.IntN(len(all))]
	}
	const table = "ip kube-proxy "
	return [...]string{
		"add rule " + table + chain + " " + rule,
		"add rule " + table + chain + " " + rule,
		"insert rule " + table + chain + " " + rule,
		fmt.Sprint("add rule ", table, chain, " position ", handle, " ", rule),
		fmt.Sprint("insert rule ", table, chain, " position ", handle, " ", rule),
		fmt.Sprint("replace rule ", table, chain, " handle ", handle, " ", rule),
		fmt.Sprint("delete rule ", table, chain, " handle ", handle),
		"flush chain " + table + chain,
		"add element " + table + "m { " + addr() + " . tcp . 80 : drop }",
		"add element " + table + "m { " + addr() + " . udp . 53 : goto c6 }",
		"delete element " + table + "m { " + addr() + " . tcp . 80 }",
		"flush map " + table + "m",
		"flush chain " + table + chain + "; delete chain " + table + chain + "; add chain " + table + chain,
		"add chain " + table + "old",
		"rename chain " + table + "old new",
		"delete chain " + table + "new",
	}[r.IntN(16)]
}

func TestEventsGiveWhatADumpGives(t *testing.T) {
	seed := gen.Seed(t)
	r := rand.New(rand.NewPCG(seed, 0))
	skeleton := "flush ruleset; table ip kube-proxy { map m { type ipv4_addr . inet_proto . inet_service : verdict; }; " +
		"chain c0 { }; chain c1 { }; chain c2 { }; chain c3 { }; chain c4 { }; chain c5 { }; chain c6 { }; }"
	load(t, skeleton)
	m := start(t, defaultQueue, nil)
	handles := func(chain string) []uint64 { return m.Snapshot(inet.IPv4).Tables[0].Chains.Get(chain).Handles.Rules() }
	current(t, m)

	steps, accepted := 200, 0
	if lab.Long() {
		steps = 5000
	}
	for range steps {
		var commands []string
		for range 1 + r.IntN(4) {
			commands = append(commands, randomCommand(r, handles))
		}
		if r.IntN(100) == 0 {
			commands = []string{skeleton}
		}
		script := strings.Join(commands, "\n")
		if _, err := try(t, script, "nft", "-f", "-"); err == nil {
			accepted++
			assertEqualsDump(t, m, script)
		}
	}
	if accepted < steps/5 {
		t.Errorf("the kernel accepted only %d of %d changes", accepted, steps)
	}
}

// Reading a chain again takes a second where it has 50,000 rules.
func TestAnInsertionIsAppliedFromItsEvent(t *testing.T) {
	load(t, "flush ruleset")
	must(t, "*filter\n-A FORWARD -p tcp -j DROP\n-A FORWARD -p udp -j DROP\nCOMMIT\n", "iptables-nft-restore")
	c, err := connect(t.Context(), &tally{}, nil, defaultQueue)
	if err != nil {
		t.Fatal(err)
	}
	defer c.close()
	for _, command := range []string{"-I FORWARD -j ACCEPT", "-I FORWARD 2 -j RETURN", "-I FORWARD 4 -j REJECT", "-R FORWARD 2 -j DROP"} {
		if _, err := c.dump(); err != nil {
			t.Fatal(err)
		}
		must(t, "", "iptables-nft", strings.Fields(command)...)
		if _, err := c.settle(); err != nil || c.unreadCount() > 0 {
			t.Fatalf("after %s, %d chains must be read again: %v", command, c.unreadCount(), err)
		}
		fresh, err := readTables(t.Context())
		if diff := cmp.Diff(describe(fresh), describe(c.freeze())); err != nil || diff != "" {
			t.Fatalf("after %s: %v\n%s", command, err, diff)
		}
	}
}

func TestWhatACommitIsSaidToDo(t *testing.T) {
	load(t, "flush ruleset; add table ip t")
	m := start(t, defaultQueue, nil)
	current(t, m)
	for _, step := range []struct {
		command string
		want    ruleset.WriteKind
	}{
		{"add chain ip t c { type filter hook forward priority 0; policy drop; }", ruleset.Added},
		{"add chain ip t c { policy accept; }", ruleset.Changed},
		{"add rule ip t c drop", ruleset.Changed},
		{"flush chain ip t c; add rule ip t c accept", ruleset.Changed},
		{"flush chain ip t c", ruleset.Emptied},
		{"delete chain ip t c", ruleset.Deleted},
		{"add chain ip t c { type filter hook forward priority 0; drop; }", ruleset.Added},
	} {
		load(t, step.command)
		current(t, m)
		var got ruleset.Write
		_, commits := m.Latest()
		for _, commit := range commits {
			if commit.Writes[0].Name == "c" {
				got = commit.Writes[0]
			}
		}
		if got.Name == "" || got.Kind != step.want {
			t.Errorf("%s: got %+v, want the kind %d", step.command, got, step.want)
		}
	}
}

// stamped returns a commit that rewrites n chains, from first on, and the dispatch chain, with one port in every rule.
func stamped(first, n, port int) string {
	var b strings.Builder
	b.WriteString("*nat\n:KUBE-SERVICES - [0:0]\n")
	for i := range n {
		fmt.Fprintf(&b, ":KUBE-SEP-%d - [0:0]\n", first+i)
	}
	for i := range n {
		fmt.Fprintf(&b, "-A KUBE-SERVICES -p tcp --dport %[2]d -j KUBE-SEP-%[1]d\n-A KUBE-SEP-%[1]d -p tcp --dport %[2]d -j ACCEPT\n", first+i, port)
	}
	return b.String() + "COMMIT\n"
}

// assertWhole fails for a snapshot in which the dispatch chain and its targets are from different commits.
func assertWhole(t *testing.T, s ruleset.Snapshot, n int) {
	for _, table := range s.Tables {
		dispatch := table.Chains.Get("KUBE-SERVICES")
		if dispatch == nil {
			continue
		}
		if len(dispatch.Rules) != n {
			t.Errorf("a torn snapshot: the dispatch chain has %d of %d rules", len(dispatch.Rules), n)
		}
		for _, r := range dispatch.Rules {
			name, _ := ruleset.Target(r.Action)
			if c := table.Chains.Get(name); c == nil || len(c.Rules) != 1 || !slices.Equal(c.Rules[0].Terms, dispatch.Rules[0].Terms) {
				t.Errorf("a torn snapshot: chain %s is not from the dispatch chain's commit", name)
				return
			}
		}
	}
}

func TestOverflowIsMendedByADump(t *testing.T) {
	const chains = 400
	load(t, "flush ruleset")
	// Holding this stops the mirror at its next snapshot, since it might otherwise keep up.
	var paused sync.Mutex
	m := start(t, 4096, func(s ruleset.Snapshot) {
		paused.Lock()
		defer paused.Unlock()
		assertWhole(t, s, chains)
	})
	current(t, m)
	func() {
		paused.Lock()
		defer paused.Unlock()
		for port := 1; port <= 4; port++ {
			must(t, stamped(0, chains, port), "iptables-nft-restore", "--noflush")
		}
	}()
	assertEqualsDump(t, m, "overflows")
	if s := m.Snapshot(inet.IPv4).Status; s.Errors == 0 || !s.Up() {
		t.Errorf("got %d errors and %v; want the overflow counted, and the source up", s.Errors, s.Err)
	}
}

func TestDumpsAreWholeWhileRulesChange(t *testing.T) {
	const idle, busy = 3000, 20
	load(t, "flush ruleset")
	must(t, stamped(busy, idle, 1), "iptables-nft-restore", "--noflush")
	must(t, stamped(0, busy, 1), "iptables-nft-restore", "--noflush")
	m := start(t, defaultQueue, func(s ruleset.Snapshot) { assertWhole(t, s, busy) })

	done := make(chan struct{})
	var readers sync.WaitGroup
	dumps := 0
	readers.Go(func() {
		for ; ; dumps++ {
			select {
			case <-done:
				return
			default:
			}
			tables, err := readTables(t.Context())
			if err != nil {
				t.Errorf("a dump under churn: %v", err)
			}
			assertWhole(t, ruleset.Snapshot{Tables: tables}, busy)
		}
	})
	for port := 2; port < 60; port++ {
		if port == 50 { // in the middle of some read
			load(t, "flush ruleset")
		}
		if _, err := try(t, stamped(0, busy, port), "iptables-nft-restore", "--noflush"); err != nil {
			t.Error(err)
		}
	}
	close(done)
	readers.Wait()
	if dumps == 0 {
		t.Error("no dump was made")
	}
	assertEqualsDump(t, m, "churn and a flush")
}

func TestOnlyWhatCanTakeTrafficIsMirrored(t *testing.T) {
	load(t, `flush ruleset; table inet other {
		set victims { type ipv4_addr; elements = { 10.96.0.1 }; }
		chain steal { ip daddr @victims dnat ip to 10.0.0.1; }
		chain policy-1 { ip saddr 10.0.0.0/8 drop; }
		chain zone { reject; }
		chain forward { type filter hook forward priority 0; iifname "cali*" jump policy-1; jump zone; }
		chain pre { type nat hook prerouting priority -150; }
	}`)
	m := start(t, defaultQueue, nil)
	names := func() (names []string) {
		for name := range current(t, m).Tables[0].Chains.All() {
			names = append(names, name)
		}
		return slices.Sorted(slices.Values(names))
	}
	if got := names(); !slices.Equal(got, []string{"forward", "pre", "zone"}) {
		t.Errorf("mirrored %v, want the base chains and the zone, but no pod's policy", got)
	}
	load(t, "add rule inet other pre jump steal")
	if got := names(); !slices.Equal(got, []string{"forward", "pre", "steal", "zone"}) {
		t.Errorf("mirrored %v, want the chain that it now jumps to as well", got)
	}
	load(t, "add element inet other victims { 10.96.0.2 }")
	assertEqualsDump(t, m, "an element was added")
	if n := m.Snapshot(inet.IPv4).Tables[0].Sets.Get("victims").Keyed.Len(); n != 2 {
		t.Errorf("the set has %d elements, want 2", n)
	}
}

func TestTableThatGoesWithItsOwner(t *testing.T) {
	load(t, "flush ruleset")
	m := start(t, defaultQueue, nil)
	owner := exec.CommandContext(t.Context(), lab.Tool(t, "nft"), "-i")
	stdin, err := owner.StdinPipe()
	if err != nil || owner.Start() != nil {
		t.Fatal("can't start nft -i:", err)
	}
	_, _ = fmt.Fprintln(stdin, "add table ip owned { flags owner; chain pre { type nat hook prerouting priority 0; }; }")
	hasTables := func(want int) {
		t.Helper()
		lab.Eventually(t, func() error {
			if got := len(m.Snapshot(inet.IPv4).Tables); got != want {
				return fmt.Errorf("%d tables, want %d", got, want)
			}
			return nil
		})
	}
	hasTables(1)
	_ = stdin.Close()
	_ = owner.Wait()
	hasTables(0)
}
