package conntrack

import (
	"context"
	"encoding/binary"
	"errors"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/judge/traffic"
	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/nfnl"
	"proxyhealth_exporter/internal/read/poll"
)

func TestMain(m *testing.M) { lab.Main(m) }

func TestPoll(t *testing.T) {
	n := lab.NewNamespace(t)
	for _, entry := range []string{
		"-p tcp -s 10.0.0.1 -d 10.96.0.1 --sport 1 --dport 443 --state ESTABLISHED",
		"-p tcp -s 10.0.0.1 -d 10.96.0.1 --sport 2 --dport 443 --state ESTABLISHED",
		"-p udp -s 10.0.0.1 -d 10.96.0.10 --sport 1 --dport 53 -r 10.244.0.5 -q 10.0.0.1 --reply-port-src 5353 --reply-port-dst 1",
		"-p icmp -s 10.0.0.1 -d 10.0.0.2 --icmp-type 8 --icmp-code 0 --icmp-id 1",
		"-p 99 -s 10.0.0.1 -d 10.0.0.2",
		"-p udp -s fd00::1 -d fd00::a --sport 1 --dport 53",
		"-p udp -s fd00::1 -d fd00::a --sport 2 --dport 53 -r fd00::5 -q fd00::1 --reply-port-src 53 --reply-port-dst 2",
		"-p icmpv6 -s fd00::1 -d fd00::2 --icmpv6-type 128 --icmpv6-code 0 --icmpv6-id 1",
	} {
		n.Run(t, "conntrack", strings.Fields("-I -t 600 "+entry)...)
	}
	var judged []string
	q := &traffic.Question{Stale: func(to, server netip.AddrPort) (service.Name, bool) {
		judged = append(judged, to.String()+" "+server.String())
		return service.Name{}, to == server
	}}
	p := New(func() *traffic.Question { return q }, slog.New(slog.DiscardHandler), nil)
	pass := func(ctx context.Context) Reading {
		_ = n.Do(func() error { p.loop.Once(ctx); return nil })
		return p.Reading()
	}

	want := inet.PerFamily[Counts]{{TCP: 2, UDP: 1, ICMP: 1, Other: 1}, {UDP: 2, ICMP: 1}}
	if r := pass(t.Context()); !r.Status.Up() || r.Entries != want || r.Traffic[inet.IPv6].StaleUDP != 1 {
		t.Errorf("got %+v, want %+v", r, want)
	}
	slices.Sort(judged)
	if want := []string{"10.96.0.10:53 10.244.0.5:5353", "[fd00::a]:53 [fd00::5]:53", "[fd00::a]:53 [fd00::a]:53"}; !slices.Equal(judged, want) {
		t.Errorf("judged %q, want %q", judged, want)
	}

	q = nil
	if r := pass(t.Context()); r.Entries != want || r.Traffic[inet.IPv6].StaleUDP != 0 || r.Traffic[inet.IPv6].Counted {
		t.Errorf("with no question: got %+v, want %+v", r, want)
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if r := pass(ctx); !r.Status.Up() {
		t.Errorf("shutting down counted as a failure: %v", r.Status.Err)
	}
}

func TestRestFollowsCost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for cost, want := range map[time.Duration]time.Duration{
			time.Millisecond: 15 * time.Second, 20 * time.Millisecond: 20 * time.Second, 250 * time.Millisecond: 25 * time.Second,
			time.Second: 100 * time.Second, time.Minute: 30 * time.Minute,
		} {
			if got := (&Poller{asked: true}).rest(poll.Round{CPU: cost}); got != want {
				t.Errorf("a pass of %v is followed by a rest of %v, want %v", cost, got, want)
			}
		}
	})
}

func TestFirstQuestionEndsTheRest(t *testing.T) {
	var q *traffic.Question
	p := New(func() *traffic.Question { return q }, nil, nil)
	costly := poll.Round{CPU: 10 * time.Second}
	if rest, r := p.rest(costly), p.loop.Once(t.Context()); rest > questionInterval || !errors.Is(r.Err, poll.ErrSkipped) {
		t.Errorf("without a question: a rest of %v, and then %v", rest, r.Err)
	}
	q = new(question())
	if r, rest := p.loop.Once(t.Context()), p.rest(costly); r.Err != nil || rest < 10*time.Minute {
		t.Errorf("with a question: %v, and then a rest of %v", r.Err, rest)
	}
}

// question knows one Service, at ports 53 and 80 of 10.96.0.1, and takes every UDP flow to be stale.
func question() traffic.Question {
	spec := &service.Service{ClusterIPs: inet.PerFamily[netip.Addr]{netip.MustParseAddr("10.96.0.1")}}
	for _, protocol := range []inet.Protocol{inet.TCP, inet.UDP, inet.SCTP} {
		spec.Ports = append(spec.Ports, service.Port{Protocol: protocol, Port: 53}, service.Port{Protocol: protocol, Port: 80})
	}
	var log service.Log
	log.Apply(service.Change{Service: spec})
	return traffic.Question{
		Objects: log.Cluster(), Once: true, Stale: func(_, _ netip.AddrPort) (service.Name, bool) { return service.Name{}, true },
	}
}

// encode gives an entry for port 53 of that Service as the kernel does, with 25 s left on its timer.
func encode(t testing.TB, protocol byte, status uint32) []byte {
	e := netlink.NewAttributeEncoder()
	e.ByteOrder = binary.BigEndian
	for _, direction := range []uint16{attrOriginal, attrReply} {
		e.Nested(direction, func(e *netlink.AttributeEncoder) error {
			e.Nested(attrIP, func(e *netlink.AttributeEncoder) error {
				e.Bytes(attrSrc4, []byte{10, 244, 0, byte(direction)})
				e.Bytes(attrDst4, []byte{10, 96, 0, 1})
				return nil
			})
			e.Nested(attrProto, func(e *netlink.AttributeEncoder) error {
				e.Uint8(attrNumber, protocol)
				e.Uint16(attrSrcPort, 1)
				e.Uint16(attrDstPort, 53)
				return nil
			})
			return nil
		})
	}
	e.Uint32(attrStatus, status)
	e.Uint32(attrTimeout, 25)
	data, err := e.Encode()
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func newCounter() *counter {
	return &counter{tally: traffic.NewTally(question()), dating: new(sightings).begin(time.Now(), &timeouts{udp: 30 * time.Second})}
}

func (c *counter) addMessage(e *entry, family uint8, data []byte) {
	if isIP, _ := e.decode(nfnl.Message{Family: family, Attrs: data}); isIP {
		c.add(e)
	}
}

func TestEntriesCostNoAllocation(t *testing.T) {
	c, e := newCounter(), &entry{}
	messages := [][]byte{
		encode(t, unix.IPPROTO_UDP, 0), encode(t, unix.IPPROTO_UDP, ruleset.StatusSeenReply), encode(t, unix.IPPROTO_SCTP, 0),
		encode(t, unix.IPPROTO_UDP, ruleset.StatusSeenReply|statusOffload), encode(t, unix.IPPROTO_UDP, statusOffload),
	}
	allocs := testing.AllocsPerRun(99, func() {
		for _, data := range messages {
			c.addMessage(e, unix.NFPROTO_IPV4, data)
		}
	})
	got := new(traffic.Watch).Sum(c.tally, time.Now())[inet.IPv4]
	if allocs > 0 || c.Entries[inet.IPv4] != (Counts{UDP: 400, SCTP: 100}) || got.StaleUDP != 400 ||
		got.Counts != (traffic.Counts{Answered: 100, Unanswered: 100}) { // which leaves the offloaded ones out
		t.Errorf("%v allocations, counts %+v and %+v", allocs, c.Entries, got)
	}
}

func FuzzEntry(f *testing.F) {
	f.Add(uint8(unix.NFPROTO_IPV4), encode(f, unix.IPPROTO_UDP, 0))
	f.Add(uint8(unix.NFPROTO_IPV6), encode(f, unix.IPPROTO_UDP, 0))
	f.Add(uint8(unix.NFPROTO_IPV4), encode(f, unix.IPPROTO_TCP, ruleset.StatusSeenReply)[:30])
	f.Fuzz(func(t *testing.T, family uint8, data []byte) {
		c := newCounter()
		c.tally.Stale = func(to, server netip.AddrPort) (service.Name, bool) {
			if !to.IsValid() || !server.IsValid() || to.Addr().Is4() != (family == unix.NFPROTO_IPV4) {
				t.Errorf("asked to judge %v and %v in family %d", to, server, family)
			}
			return service.Name{}, false
		}
		c.addMessage(&entry{}, family, data)
	})
}
