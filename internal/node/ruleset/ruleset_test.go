package ruleset

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"proxyhealth_exporter/internal/node/inet"
)

func key(dst string, port uint16, src string) Key {
	k := Key{Dst: netip.MustParseAddr(dst), Protocol: inet.TCP, Port: port}
	k.Src, _ = netip.ParseAddr(src)
	return k
}

func TestKeysAreLaidOutAsInTheKernel(t *testing.T) {
	cases := []struct {
		key    Key
		fields []Field
		want   string
	}{
		{Key{Port: 80}, []Field{FieldPort}, "0050"},
		{key("10.0.0.1", 80, ""), []Field{FieldDst, FieldProtocol, FieldPort}, "0a000001" + "06000000" + "00500000"},
		{
			key("fd00::1", 443, "fd00::2"), []Field{FieldSrc, FieldDst, FieldProtocol, FieldPort},
			"fd000000000000000000000000000002" + "fd000000000000000000000000000001" + "06000000" + "01bb0000",
		},
	}
	for _, c := range cases {
		raw := c.key.Append(nil, c.fields)
		if got := fmt.Sprintf("%x", raw); got != c.want {
			t.Errorf("%v is %s, want %s", c.key, got, c.want)
		}
		if back := ParseKey(c.fields, string(raw)); back != c.key {
			t.Errorf("%v came back as %v", c.key, back)
		}
	}
}

func TestFind(t *testing.T) {
	one, two := []Field{FieldDst}, []Field{FieldDst, FieldPort}
	raw := func(fields []Field, dst string, port uint16) string {
		return string(key(dst, port, "").Append(nil, fields))
	}
	var named Set
	elements := named.Keyed.Edit()
	elements.Put(&Element{Key: raw(one, "10.0.0.1", 0), Comment: "exact"})
	elements.Put(&Element{Comment: "the rest"})
	named.Keyed = elements.Freeze()
	adjacent := &Set{Interval: true, List: []Element{
		{Key: raw(one, "10.0.0.0", 0), Comment: "low"}, {Key: raw(one, "10.0.1.0", 0), Ends: true},
		{Key: raw(one, "10.0.1.0", 0), Comment: "high"}, {Key: raw(one, "10.0.2.0", 0), Ends: true},
	}}
	ranges := &Set{
		Interval: true, List: []Element{
			{Key: raw(two, "10.0.0.1", 80), Through: raw(two, "10.0.0.9", 90), Comment: "box"},
		},
	}
	cases := []struct {
		set    *Set
		fields []Field
		dst    string
		port   uint16
		want   string
	}{
		{&named, one, "10.0.0.1", 0, "exact"},
		{&named, one, "10.0.0.2", 0, "the rest"},
		{adjacent, one, "9.255.255.255", 0, ""},
		{adjacent, one, "10.0.0.255", 0, "low"},
		{adjacent, one, "10.0.1.0", 0, "high"},
		{adjacent, one, "10.0.2.0", 0, ""},
		{ranges, two, "10.0.0.5", 90, "box"},
		{ranges, two, "10.0.0.5", 91, ""}, // between the two keys as bytes, but outside the ports
	}
	for _, c := range cases {
		got := ""
		if e := c.set.Find(c.fields, []byte(raw(c.fields, c.dst, c.port))); e != nil {
			got = e.Comment
		}
		if got != c.want {
			t.Errorf("%s port %d finds %q, want %q", c.dst, c.port, got, c.want)
		}
	}
}

func TestChoices(t *testing.T) {
	element := func(order binary.AppendByteOrder, n uint32, name string) Element {
		return Element{Key: string(order.AppendUint32(nil, n)), Comment: name, Ends: name == ""}
	}
	native, big := binary.NativeEndian, binary.BigEndian
	cases := map[string]*Set{
		"[a:1 b:1]": {
			List: []Element{
				element(native, 0, "too low"), element(native, 1, "a"), element(native, 10, "b"),
				element(native, 11, "too high"),
			},
		},
		"[a:1 b:3 c:2]": {Interval: true, List: []Element{
			element(big, 0, "a"), element(big, 2, "b"), element(big, 2, ""), element(big, 5, ""),
			element(big, 9, "c"), element(big, 300, ""),
		}},
	}
	for want, set := range cases {
		var got []string
		for e, n := range (&Pick{Modulus: 10, Offset: 1}).Choices(set) {
			got = append(got, fmt.Sprint(e.Comment, ":", n))
		}
		if slices.Sort(got); fmt.Sprint(got) != want {
			t.Errorf("got %v, want %s", got, want)
		}
	}
}

func TestDestinationIgnoresWhatIsNegatedOrWide(t *testing.T) {
	prefix := netip.MustParsePrefix("10.0.0.1/32")
	exact := Rule{
		Terms: []Term{NewAddrIn(prefix, Dst, false), ProtocolIs{Protocol: inet.UDP}, PortIn{From: 53, To: 53}},
	}
	if got := exact.Destination(); got != (Destination{prefix, inet.UDP, 53}) {
		t.Errorf("got %v", got)
	}
	loose := Rule{Terms: []Term{
		NewAddrIn(prefix, Dst, true), NewAddrIn(prefix, Src, false), ProtocolIs{Protocol: inet.UDP, Not: true},
		PortIn{From: 53, To: 54}, PortIn{From: 80, To: 80, Not: true},
	}}
	if got := loose.Destination(); got != (Destination{}) {
		t.Errorf("got %v, want nothing", got)
	}
}

func TestRef(t *testing.T) {
	c := Chain{Name: "c", Rules: []Rule{{Sum: 7}, {Sum: 8}}, Handles: NewHandles(1, []uint64{30, 20})}
	if got := c.Ref(TableID{}, 2); got != (RuleRef{Chain: "c", Position: 2, Handle: 20, Sum: 8}) {
		t.Errorf("the second rule is %+v", got)
	}
	if got := c.Ref(TableID{}, 0); got != (RuleRef{Chain: "c"}) || got.IsZero() {
		t.Errorf("the policy is %+v", got)
	}
}

func TestACounterThatFellWasReset(t *testing.T) {
	if got := (Count{5, 500}).Since(Count{2, 200}); got != (Count{3, 300}) {
		t.Errorf("a rise counts %v", got)
	}
	if got := (Count{5, 100}).Since(Count{2, 200}); got != (Count{5, 100}) {
		t.Errorf("a fall counts %v", got)
	}
}
