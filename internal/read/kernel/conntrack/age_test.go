package conntrack

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"proxyhealth_exporter/internal/judge/traffic"
	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// TestOnlyRecentConnectionsCount puts entries of chosen ages into a real table, whose timeouts are not the usual ones.
func TestOnlyRecentConnectionsCount(t *testing.T) {
	n := lab.NewNamespace(t)
	n.Run(t, "conntrack", "-C") // which loads the module
	for name, value := range map[string]string{
		"tcp_timeout_syn_sent": "500", "tcp_timeout_time_wait": "700", "tcp_timeout_established": "9000", "udp_timeout": "200",
	} {
		n.Sysctl(t, "net/netfilter/nf_conntrack_"+name, value)
	}
	const (
		tcp, dns, udp = "-p tcp --dport 80 ", "-p udp --dport 53 ", "-p udp --dport 80 "
		replied       = " -u SEEN_REPLY"
	)
	none, answered, unanswered := traffic.Counts{}, traffic.Counts{Answered: 1}, traffic.Counts{Unanswered: 1}
	cases := []struct {
		name, entry string
		// first is the count in a first pass, and again a window later. fresh is that of a copy made in between.
		first, again, fresh traffic.Counts
	}{
		{"a SYN in flight, or sent again and again", tcp + "--state SYN_SENT -t 500", none, unanswered, none},
		{"a SYN without a reply", tcp + "--state SYN_SENT -t 490", unanswered, unanswered, unanswered},
		{"a SYN of a minute ago", tcp + "--state SYN_SENT -t 440", none, none, none},
		{"a SYN under another timeout", tcp + "--state SYN_SENT -t 600", none, none, none},
		{"picked up in mid-stream", tcp + "--state ESTABLISHED -t 490", none, none, none},
		{"just closed", tcp + "--state TIME_WAIT -t 695" + replied, answered, answered, answered},
		{"closed a minute ago", tcp + "--state TIME_WAIT -t 640" + replied, none, none, none},
		{"open and in use", tcp + "--state ESTABLISHED -t 9000" + replied, answered, none, answered},
		{"open and idle", tcp + "--state ESTABLISHED -t 8000" + replied, none, none, none},
		{"open with data in flight", tcp + "--state ESTABLISHED -t 300" + replied, none, none, answered},
		{"a query in flight, or sent again and again", dns + "-t 200", none, unanswered, none},
		{"a query without a reply", dns + "-t 190", unanswered, unanswered, unanswered},
		{"a query with a reply", dns + "-t 190" + replied, answered, none, answered},
		{"a socket that had a reply, and goes on", dns + "-t 300" + replied, none, none, answered},
		{"one-way UDP", udp + "-t 190", none, none, none},
	}
	insert := func(round int) {
		var script strings.Builder
		for i, c := range cases {
			fmt.Fprintf(&script, "-I -s 10.0.0.1 -d 10.96.0.1 -r 10.244.%d.%d -q 10.0.0.1 %s --sport %d --reply-port-src 80 --reply-port-dst %[4]d\n",
				round, i, c.entry, 1000*round+i+1)
		}
		n.Pipe(t, script.String(), "conntrack", "--load-file", "-")
	}
	var r Reader
	pass := func() map[string]traffic.Counts {
		var p Pass
		if err := n.Do(func() (err error) { p, err = r.Read(t.Context(), new(question())); return err }); err != nil || p.Undated != nil {
			t.Fatal(err, p.Undated)
		}
		counts := map[string]traffic.Counts{}
		for _, e := range p.Traffic[inet.IPv4].Endpoints {
			counts[e.Addr.Addr().String()] = e.Counts
		}
		return counts
	}
	insert(0)
	first := pass()
	r.earlier[0].at = r.earlier[0].at.Add(-traffic.Window)
	insert(1)
	second := pass()
	for i, c := range cases {
		old, fresh := fmt.Sprint("10.244.0.", i), fmt.Sprint("10.244.1.", i)
		if first[old] != c.first || second[old] != c.again || second[fresh] != c.fresh {
			t.Errorf("%s: got %v, %v and %v, want %v, %v and %v",
				c.name, first[old], second[old], second[fresh], c.first, c.again, c.fresh)
		}
	}
}

func TestAPassOfAWindowAgoIsAlwaysKept(t *testing.T) {
	var all sightings
	now := time.Now()
	for i, rest := range []int{0, 100, 15, 15, 15, 25, 15, 20, 15} {
		now = now.Add(time.Duration(rest) * time.Second)
		d := all.begin(now, nil)
		if all = append(all, d.now); i > 0 && (d.old == nil || d.last != all[len(all)-2]) || len(all) > 3 {
			t.Errorf("pass %d: %d are kept, and the old one is %p", i, len(all), d.old)
		}
	}
}

func TestAnOpenConnectionIsOldWithinAMinute(t *testing.T) {
	for interval := minInterval; interval <= timelyInterval; interval += 100 * time.Millisecond {
		var all sightings
		opened := time.Now() // just after the first pass
		for now := opened; ; now = now.Add(interval) {
			d := all.begin(now, nil)
			if all = append(all, d.now); now.Sub(opened) > 55*time.Second {
				t.Fatalf("with passes every %v it is still new after %v", interval, now.Sub(opened)-interval)
			}
			if d.old != nil && d.old.at.After(opened) {
				break
			}
		}
	}
}

func TestFilterSeldomErrs(t *testing.T) {
	const open = 100_000
	var f filter
	random := rand.New(rand.NewPCG(1, 1))
	for range open {
		id := random.Uint32()
		if f.add(id); !f.has(id) {
			t.Fatalf("%d is forgotten", id)
		}
	}
	wrong := 0
	for range open {
		if f.has(random.Uint32()) {
			wrong++
		}
	}
	if wrong > open/350 {
		t.Errorf("%d of %d new connections are taken for old ones", wrong, open)
	}
}
