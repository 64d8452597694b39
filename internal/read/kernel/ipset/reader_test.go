package ipset

import (
	"encoding/json"
	"strings"
	"testing"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/ruleset"
)

func newReader(t *testing.T, n *lab.Namespace) (r *Reader) {
	if err := n.Do(func() error { r = NewReader(t.Context()); return r.Err() }); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(r.Close)
	return r
}

func TestEveryType(t *testing.T) {
	const inexpressible = ""
	for _, c := range []struct{ create, add, want string }{
		{"hash:ip timeout 600 comment", "10.0.0.1 comment x", "address:10.0.0.1"},
		{"hash:ip netmask 24", "10.0.0.1", "address:10.0.0.0,bits:24"},
		{"hash:ip family inet6 netmask 64", "fd00::1", "address:fd00::,bits:64"},
		{"hash:net", "10.0.0.0/8 nomatch", "address:10.0.0.0,bits:8,except:true"},
		{"hash:net counters", "10.0.0.1", "address:10.0.0.1"},
		{"hash:ip,port", "10.0.0.1,icmp:3/1", "address:10.0.0.1,protocol:1,port:769"},
		{"hash:net,port family inet6", "fd00::/8,udp:53", "address:fd00::,bits:8,protocol:17,port:53"},
		{"hash:ip,port,ip", "10.0.0.1,80,10.0.0.2", "address:10.0.0.1,protocol:6,port:80,second:10.0.0.2/32"},
		{"hash:ip,port,net", "10.0.0.1,80,11.0.0.0/8", "address:10.0.0.1,protocol:6,port:80,second:11.0.0.0/8"},
		{"hash:net,net", "10.0.0.0/8,11.0.0.0/9", "address:10.0.0.0,bits:8,second:11.0.0.0/9"},
		{"hash:net,port,net", "10.0.0.1,80,11.0.0.0/9", "address:10.0.0.1,protocol:6,port:80,second:11.0.0.0/9"},
		{"hash:net,iface", "0.0.0.0/0,eth0", "address:0.0.0.0,bits:0,interface:eth0"},
		{"bitmap:ip range 10.0.0.0/16 netmask 24", "10.0.7.1", "address:10.0.7.0,bits:24"},
		{"bitmap:port range 1-99", "80", "port:80"},
		{"list:set", "other", "set:other"},
		{"hash:net,iface", "10.0.0.0/8,physdev:eth0", inexpressible},
		{"hash:net,iface", "10.0.0.0/8,eth wildcard", inexpressible},
		{"hash:ip bitmask 255.0.255.0", "10.0.0.1", inexpressible},
		{"bitmap:ip,mac range 10.0.0.0/24", "10.0.0.1,02:00:00:00:00:01", inexpressible},
	} {
		t.Run(c.create, func(t *testing.T) {
			n := lab.NewNamespace(t)
			script := "create other hash:ip\ncreate s " + c.create + "\n"
			if _, err := n.Try(script, lab.Tool(t, "ipset"), "restore"); err != nil {
				t.Skip("the kernel or the tool lacks the type:", err)
			}
			n.Pipe(t, "add s "+c.add+"\n", "ipset", "restore")
			r := newReader(t, n)
			got := inexpressible
			if set := r.IPSet("s"); set != nil {
				text, _ := json.Marshal(set.Members)
				got = strings.Trim(strings.ReplaceAll(string(text), `"`, ""), "[{}]")
				if set.Type != strings.Fields(c.create)[0] {
					t.Errorf("the type is %q", set.Type)
				}
			}
			if got != c.want || r.Err() != nil {
				t.Errorf("%s gave %q and %v, want %q", c.add, got, r.Err(), c.want)
			}
		})
	}
}

func TestNamesAndNumbers(t *testing.T) {
	n, sets := read(t, "create unasked hash:ip\ncreate inner hash:ip\ncreate outer list:set\nadd outer inner\n",
		"#2", "outer", "#9", "absent")
	if len(sets) != 2 || sets[0].Name != "outer" || sets[1].Name != "inner" {
		t.Errorf("got %+v, want the list and its member", sets)
	}
	r := newReader(t, n)
	if r.IPSet(strings.Repeat("long", 20)) != nil {
		t.Error("an impossible name gave a set")
	}
	first := r.IPSet(ruleset.IPSetNumber(1))
	n.Run(t, "ipset", "add", "inner", "10.0.0.1")
	if first == nil || r.IPSet("inner") != first {
		t.Errorf("by its number the set is %+v, and by its name %+v", first, r.IPSet("inner"))
	}
}
