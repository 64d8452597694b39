package conntrack

import (
	"context"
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

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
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
	p := New(func() Judge {
		return func(dst, replySrc netip.AddrPort) bool {
			judged = append(judged, dst.String()+" "+replySrc.String())
			return dst == replySrc
		}
	}, slog.New(slog.DiscardHandler))
	pass := func(ctx context.Context) Reading {
		_ = n.Do(func() error { p.loop.Once(ctx); return nil })
		return p.Reading()
	}

	want := inet.PerFamily[Counts]{{TCP: 2, UDP: 1, ICMP: 1, Other: 1}, {UDP: 2, ICMP: 1, StaleUDP: 1}}
	if r := pass(t.Context()); !r.Status.Up() || r.Families != want {
		t.Errorf("got %+v, want %+v", r, want)
	}
	slices.Sort(judged)
	if want := []string{"10.96.0.10:53 10.244.0.5:5353", "[fd00::a]:53 [fd00::5]:53", "[fd00::a]:53 [fd00::a]:53"}; !slices.Equal(judged, want) {
		t.Errorf("judged %q, want %q", judged, want)
	}

	p.flows, want[inet.IPv6].StaleUDP = nil, 0
	if r := pass(t.Context()); r.Families != want {
		t.Errorf("with no judge: got %+v, want %+v", r, want)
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
			time.Millisecond: 15 * time.Second, 60 * time.Millisecond: time.Minute, time.Minute: 30 * time.Minute,
		} {
			if got := New(nil, nil).rest(poll.Round{CPU: cost}); got != want {
				t.Errorf("a pass of %v is followed by a rest of %v, want %v", cost, got, want)
			}
		}
	})
}

func TestFirstJudgeEndsTheRest(t *testing.T) {
	var judge Judge
	p := New(func() Judge { return judge }, nil)
	costly := poll.Round{CPU: time.Second}
	if rest, r := p.rest(costly), p.loop.Once(t.Context()); rest > judgeInterval || !errors.Is(r.Err, poll.ErrSkipped) {
		t.Errorf("without a judge: a rest of %v, and then %v", rest, r.Err)
	}
	judge = func(_, _ netip.AddrPort) bool { return false }
	if r, rest := p.loop.Once(t.Context()), p.rest(costly); r.Err != nil || rest < 10*time.Minute {
		t.Errorf("with a judge: %v, and then a rest of %v", r.Err, rest)
	}
}

// entry encodes an IPv4 flow as the kernel does.
func entry(t testing.TB, protocol byte) []byte {
	e := netlink.NewAttributeEncoder()
	for _, direction := range []uint16{attrOriginal, attrReply} {
		e.Nested(direction, func(e *netlink.AttributeEncoder) error {
			e.Nested(attrIP, func(e *netlink.AttributeEncoder) error {
				e.Bytes(attrSrc4, []byte{10, 0, 0, 1})
				e.Bytes(attrDst4, []byte{10, 0, 0, 2})
				return nil
			})
			e.Nested(attrProto, func(e *netlink.AttributeEncoder) error {
				e.Uint8(attrNumber, protocol)
				e.Bytes(attrSrcPort, []byte{0, 1})
				e.Bytes(attrDstPort, []byte{0, 53})
				return nil
			})
			return nil
		})
	}
	data, err := e.Encode()
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func TestEntriesCostNoAllocation(t *testing.T) {
	counter := tally{judge: func(_, _ netip.AddrPort) bool { return true }}
	udp, sctp := entry(t, unix.IPPROTO_UDP), entry(t, unix.IPPROTO_SCTP)
	allocs := testing.AllocsPerRun(99, func() {
		_ = counter.add(nfnl.Message{Family: unix.NFPROTO_IPV4, Attrs: udp})
		_ = counter.add(nfnl.Message{Family: unix.NFPROTO_IPV4, Attrs: sctp})
	})
	if allocs > 0 || counter.counts[inet.IPv4] != (Counts{UDP: 100, StaleUDP: 100, SCTP: 100}) {
		t.Errorf("%v allocations, counts %+v", allocs, counter.counts)
	}
}

func FuzzEntry(f *testing.F) {
	f.Add(uint8(unix.NFPROTO_IPV4), entry(f, unix.IPPROTO_UDP))
	f.Add(uint8(unix.NFPROTO_IPV6), entry(f, unix.IPPROTO_UDP))
	f.Add(uint8(unix.NFPROTO_IPV4), entry(f, unix.IPPROTO_TCP)[:30])
	f.Fuzz(func(t *testing.T, family uint8, data []byte) {
		counter := tally{judge: func(dst, replySrc netip.AddrPort) bool {
			if !dst.IsValid() || !replySrc.IsValid() || dst.Addr().Is4() != (family == unix.NFPROTO_IPV4) {
				t.Errorf("asked to judge %v and %v in family %d", dst, replySrc, family)
			}
			return false
		}}
		_ = counter.add(nfnl.Message{Family: family, Attrs: data})
	})
}
