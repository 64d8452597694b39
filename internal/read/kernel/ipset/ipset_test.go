package ipset

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

func TestMain(m *testing.M) { lab.Main(m) }

func read(t *testing.T, script string, names ...string) (*lab.Namespace, []ruleset.IPSet) {
	t.Helper()
	n := lab.NewNamespace(t)
	n.Pipe(t, script, lab.Tool(t, "ipset"), "restore")
	var sets []ruleset.IPSet
	if err := n.Do(func() (err error) { sets, err = Read(t.Context(), names); return err }); err != nil {
		t.Fatal(err)
	}
	return n, sets
}

func TestMembershipIsTheKernels(t *testing.T) {
	n, sets := read(t, `create ports bitmap:port range 0-65535
add ports 80
create ips hash:ip
add ips 10.96.0.1
create frontends hash:ip,port family inet6
add frontends fd00::1,udp:80
create pairs hash:ip,port,ip
add pairs 10.96.0.1,tcp:80,192.0.2.7
create nets hash:ip,port,net
add nets 10.96.0.1,tcp:80,192.0.2.0/29
create nets6 hash:ip,port,net family inet6
add nets6 fd00::1,udp:80,2001:db8::7/128
`, "ports", "ips", "frontends", "pairs", "nets", "nets6")
	if len(sets) != 6 {
		t.Fatalf("got %+v", sets)
	}
	addr := netip.MustParseAddr
	for i, s := range sets {
		if s.Index == nil || int(*s.Index) != i {
			t.Errorf("%s has the index %v, want %d", s.Name, s.Index, i)
		}
		set, elements := Elements(s)
		set.List = elements
		in := ruleset.Key{Dst: addr("10.96.0.1"), Protocol: inet.TCP, Port: 80, Src: addr("192.0.2.7")}
		if s.Members[0].Addr.Is6() {
			in = ruleset.Key{Dst: addr("fd00::1"), Protocol: inet.UDP, Port: 80, Src: addr("2001:db8::7")}
		}
		keys := []ruleset.Key{in, in, in, in, in, in}
		keys[1].Dst, keys[2].Port, keys[3].Protocol = in.Dst.Next(), 81, inet.SCTP
		keys[4].Src, keys[5].Src = in.Src.Next(), in.Src.Prev()
		for _, k := range keys {
			port := fmt.Sprintf("%s:%d", strings.ToLower(k.Protocol.String()), k.Port)
			parts := []string{k.Dst.String(), port, k.Src.String()}
			entry := strings.Join(parts[:strings.Count(s.Type, ",")+1], ",")
			if s.Type == Ports {
				entry = fmt.Sprint(k.Port)
			}
			_, err := n.Try("", "ipset", "test", s.Name, entry)
			if got := set.Find(set.Fields, k.Append(nil, set.Fields)) != nil; got != (err == nil) || k == in && !got {
				t.Errorf("%s holds %s: %v, but ipset says %v", s.Name, entry, got, err)
			}
		}
		if back := FromRuleset(set); back.Type != s.Type || back.Members[0] != s.Members[0] {
			t.Errorf("%+v came back as %+v", s, back)
		}
	}
}

func TestASetUnlikeKubeProxysHasNoElements(t *testing.T) {
	_, sets := read(t, `create other hash:net
create exceptions hash:ip,port,net
add exceptions 10.96.0.1,tcp:80,192.0.2.0/29 nomatch
create masked hash:ip netmask 24
add masked 10.96.0.0
create empty hash:ip
`, "absent", "other", "exceptions", "masked", "empty")
	sets = slices.DeleteFunc(sets, func(s ruleset.IPSet) bool {
		layout, _ := Elements(s)
		return layout == nil
	})
	if len(sets) != 1 || sets[0].Name != "empty" {
		t.Errorf("got %+v, want the empty set alone", sets)
	}
}

func TestALongSetIsReadWhole(t *testing.T) {
	_, sets := read(t, "create long hash:ip,port\nadd long 10.96.0.1,tcp:1-5000\n", "long")
	if len(sets) != 1 || len(sets[0].Members) != 5000 || sets[0].Type != IPPorts {
		t.Errorf("got %.300v", fmt.Sprint(sets))
	}
}
