package e2e

import (
	"fmt"
	"math"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// agreeWithKernel makes a real connection for each trace. Its fate must be one of the trace's branches, and the rules
// that the kernel says it met must be that branch's steps, word for word.
func agreeWithKernel(t *testing.T, n *node, traces []traced) {
	account := countedRules(t, n)
	if n.backend == lab.NFTables {
		account = monitoredRules(t, n)
	}
	// Once a client has been seen, affinity takes it another way. Each trace's client calls once.
	for _, tr := range traces {
		to := netip.MustParseAddrPort(strings.TrimSuffix(tr.To, "/UDP"))
		f := inet.FamilyOf(to.Addr())
		conn, client := lab.Connection{Protocol: inet.UDP, To: to}, lab.LocalIP(f, 0)
		switch tr.From {
		case "outside":
			conn.From, client = n.Outside, lab.OutsideIP(f)
		case "pod":
			conn.From, client = n.Pod, lab.PodIP(f)
		case "node":
			conn.From, client = n.Namespace, lab.NodeIP(f)
		default:
			conn.From, conn.Source = n.LocalPod(0), client
		}
		var result lab.Result
		met := account(f, func() { result = n.Call(t, conn) })

		name := fmt.Sprintf("%s (%s) from %s", tr.To, tr.Service, tr.From)
		for _, o := range tr.Outcomes {
			if math.Abs(o.Share*float64(len(tr.Outcomes))-1) > 1e-6 || !o.Wanted {
				t.Errorf("%s: the branch %+v is one of %d", name, o, len(tr.Outcomes))
			}
		}
		i := slices.IndexFunc(tr.Outcomes, func(o tracedOutcome) bool { return o.Endpoint == result.Server })
		if i < 0 {
			t.Errorf("%s is %v, and the trace has %+v", name, result, tr.Outcomes)
			continue
		}
		o := tr.Outcomes[i]
		fates := map[string][]lab.Fate{"forward": {lab.Answered}, "reject": {lab.Refused}, "drop": {lab.Lost}}
		if tr.From == "node" { // whose own firewall makes the send fail
			fates["drop"] = append(fates["drop"], lab.Unreachable)
		}
		if !slices.Contains(fates[o.Verdict], result.Fate) ||
			result.Fate == lab.Answered && o.Masquerade != (result.Client != client) {
			t.Errorf("%s is %v, and the trace has %+v", name, result, o)
		}
		var steps []string
		for _, i := range o.Steps {
			if s := tr.Steps[i]; s.Position > 0 && s.Action != "skip" && (!s.Reply || n.backend != lab.NFTables) {
				if n.backend == lab.NFTables {
					s.Rule = s.Chain + " " + s.Rule
				}
				steps = append(steps, s.Table+" "+s.Rule)
			}
		}
		if err := met(steps); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
	t.Logf("%d connections", len(traces))
}

// An account runs call, and returns a check of a list of steps against the rules that matched meanwhile.
type account func(f inet.Family, call func()) func(steps []string) error

// monitoredRules uses "nft monitor trace", which gives the rules that a first packet matched, in order.
func monitoredRules(t *testing.T, n *node) account {
	const markerPort = 9
	n.Pipe(t, `table inet watch {
		chain arriving { type filter hook prerouting priority -190; meta l4proto udp ct state new meta nftrace set 1; }
		chain leaving { type filter hook output priority -190; meta l4proto udp ct state new meta nftrace set 1; }
	}`, "nft", "-f", "-")
	monitor := n.Start(t, "nft", "monitor", "trace")
	t.Cleanup(func() { n.Run(t, "nft", "delete table inet watch") })
	// events returns what was printed since the last call. A marker packet shows that the monitor has caught up.
	read, markers := 0, uint16(0)
	events := func() (text string) {
		markers++
		lab.Eventually(t, func() error {
			marker := netip.AddrPortFrom(inet.Localhost(), markerPort+markers)
			n.Call(t, lab.Connection{From: n.Namespace, Protocol: inet.UDP, To: marker})
			log := monitor.Log()
			end := strings.Index(log[read:], fmt.Sprintf("udp dport %d ", markerPort+markers))
			if end < 0 {
				return fmt.Errorf("nft monitor has not printed marker %d", markers)
			}
			text, read = log[read:read+end], read+end
			return nil
		})
		return text
	}
	events()
	return func(_ inet.Family, call func()) func([]string) error {
		call()
		text := events()
		// Late lines of the last marker have another id than the connection's packet.
		var ids, met []string
		for _, m := range regexp.MustCompile(`trace id (\w+) .* packet: .*daddr (\S+)`).FindAllStringSubmatch(text,
			-1) {
			if m[2] != inet.Localhost().String() {
				ids = append(ids, m[1])
			}
		}
		rule := regexp.MustCompile(`trace id (\w+) ip6? (kube-proxy \S+) rule (.*) \(verdict .*`)
		for _, m := range rule.FindAllStringSubmatch(text, -1) {
			if slices.Contains(ids, m[1]) {
				met = append(met, m[2]+" "+m[3])
			}
		}
		return func(steps []string) error {
			if !slices.Equal(steps, met) {
				return fmt.Errorf("the trace has\n%s\nand the kernel\n%s", strings.Join(steps, "\n"),
					strings.Join(met, "\n"))
			}
			return nil
		}
	}
}

// countedRules uses iptables' counters. They have no order, and count replies and ICMP errors too.
func countedRules(t *testing.T, n *node) account {
	counters := func(f inet.Family) map[string]string {
		rules, table := map[string]string{}, ""
		for line := range strings.Lines(n.Run(t, n.backend.IPTables(f)+"-save", "--counters")) {
			if line = strings.TrimSpace(line); strings.HasPrefix(line, "*") {
				table = line[1:]
			} else if count, rule, _ := strings.Cut(line, " "); strings.HasPrefix(count, "[") {
				rules[table+" "+rule] = count
			}
		}
		return rules
	}
	return func(f inet.Family, call func()) func([]string) error {
		before := counters(f)
		call()
		after := counters(f)
		return func(steps []string) error {
			for _, step := range steps {
				if before[step] == after[step] {
					return fmt.Errorf("no packet matched the step %s", step)
				}
			}
			decides := regexp.MustCompile(`^nat |-j (DROP|REJECT)`)
			for rule := range after {
				if before[rule] != after[rule] && decides.MatchString(rule) && !slices.Contains(steps, rule) {
					return fmt.Errorf("the trace lacks %s:\n%s", rule, strings.Join(steps, "\n"))
				}
			}
			return nil
		}
	}
}
