package host

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/routing"
	"proxyhealth_exporter/internal/read/kernel/nlsock"
)

// randomPrefix draws from so few addresses that prefixes nest and tie.
func randomPrefix(r *rand.Rand, f inet.Family) (netip.Addr, netip.Prefix) {
	a := addr(fmt.Sprintf(inet.PerFamily[string]{"10.0.0.%d", "fd00::%x"}[f], r.IntN(64)))
	if r.IntN(20) == 0 {
		return a, netip.PrefixFrom(f.First(), 0)
	}
	return a, netip.PrefixFrom(a, a.BitLen()-r.IntN(7)).Masked()
}

func randomRoute(r *rand.Rand, f inet.Family, table int) string {
	_, to := randomPrefix(r, f)
	route := fmt.Sprintf("%v table %d metric %d", to, table, 1+r.IntN(2))
	if _, from := randomPrefix(r, f); f == inet.IPv6 && r.IntN(4) == 0 {
		route += " from " + from.String()
	}
	via := func() string {
		return fmt.Sprintf(inet.PerFamily[string]{" via 192.0.2.%d", " via 2001:db8::%d"}[f], 20+r.IntN(50))
	}
	switch choice := r.IntN(8); {
	case choice == 0:
		return []string{"blackhole ", "unreachable ", "prohibit ", "throw "}[r.IntN(4)] + route
	case choice == 1:
		return route + " nexthop" + via() + " nexthop" + via()
	case choice == 2 && f == inet.IPv4:
		return route + " tos 0x10" + via()
	case choice < 5 && f == inet.IPv6:
		return route + " dev " + []string{"eth0", "eth1"}[r.IntN(2)] + " pref " + []string{"low", "high"}[r.IntN(2)]
	}
	return route + via()
}

// kernelRoute asks as "ip route get" does. A mark chooses the table.
func kernelRoute(conn *nlsock.Conn, table uint32, src, dst netip.Addr) (kind routing.Kind, hop routing.Hop, err error) {
	request := nlsock.Attrs(requestFor(inet.FamilyOf(dst), unix.SizeofRtMsg))
	request = request.Append(unix.RTA_DST, dst.AsSlice()).AppendNative32(unix.RTA_MARK, table)
	if src.Is6() {
		request = request.Append(unix.RTA_SRC, src.AsSlice())
	}
	err = conn.Get(unix.RTM_GETROUTE, request, func(m nlsock.Message) error {
		a := m.AttrsAfter(unix.SizeofRtMsg)
		hop = routing.Hop{Link: ifindex(a.Find(unix.RTA_OIF).Native32()), Gateway: a.Find(unix.RTA_GATEWAY).Addr()}
		return nil
	})
	for errno, kind := range map[error]routing.Kind{
		unix.EINVAL: routing.Blackhole, unix.EHOSTUNREACH: routing.Unreachable,
		unix.EACCES: routing.Prohibit, unix.ENETUNREACH: routing.Throw,
	} {
		if errors.Is(err, errno) {
			return kind, hop, nil
		}
	}
	return routing.Unicast, hop, err
}

func TestFindAgreesWithTheKernel(t *testing.T) {
	tables := 50
	if lab.Long() {
		tables = 1000
	}
	for _, f := range inet.Families() {
		n := newNode(t)
		n.plug("eth1")
		n.settle()
		r := rand.New(rand.NewPCG(19, uint64(f)))
		var script strings.Builder
		for table := 1000; table < 1000+tables; table++ {
			fmt.Fprintf(&script, "rule add pref 1 fwmark %d table %[1]d\n", table)
			for range r.IntN(30) {
				fmt.Fprintln(&script, "route append", randomRoute(r, f, table))
			}
		}
		script.WriteString("rule add pref 2 unreachable\n")
		// The kernel refuses a few as duplicates.
		_, _ = n.Try(script.String(), "ip", inet.PerFamily[string]{"-4", "-6"}[f], "-force", "-batch", "-")
		s := n.state(f)
		if len(s.Routes) < 10*tables {
			t.Fatalf("%v has only %d routes", f, len(s.Routes))
		}
		var conn *nlsock.Conn
		dial := func() (err error) {
			conn, err = nlsock.Dial(t.Context(), unix.NETLINK_ROUTE)
			return err
		}
		if err := n.Do(dial); err != nil {
			t.Fatal(err)
		}
		for range 200 * tables {
			table := uint32(1000 + r.IntN(tables))
			src, _ := randomPrefix(r, f)
			dst, _ := randomPrefix(r, f)
			kind, hop, err := kernelRoute(conn, table, src, dst)
			got := s.Find(table, src, dst, 0)
			if got == nil {
				got = &routing.Route{Kind: routing.Throw}
			}
			if err != nil || got.Kind != kind || kind == routing.Unicast && !slices.Contains(got.Hops, hop) {
				t.Fatalf("from %v to %v: found %s, but the kernel says %s %v (%v), in\n%s",
					src, dst, brief(got), kind, hop, err,
					n.Run(t, "ip", inet.PerFamily[string]{"-4", "-6"}[f], "route", "show", "table", fmt.Sprint(table)))
			}
		}
	}
}
