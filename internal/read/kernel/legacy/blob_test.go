package legacy

import (
	"slices"
	"testing"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
)

func FuzzBlob(f *testing.F) {
	restore(f, inet.IPv4, "*security\n:A - [0:0]\n-A INPUT -i eth+ -p tcp --dport 80 -m comment --comment x -j A\nCOMMIT\n")
	c := &conn{abi: abiOf(inet.IPv4)}
	defer c.close()
	var e extent
	if err := c.withBlob("security", func(b blob) error { e = b.extent; f.Add(slices.Clone(b.data)); return nil }); err != nil {
		f.Fatal(err)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		b := blob{abiOf(inet.IPv4), e, slices.Clone(data)}
		first, _, err := b.digest()
		if err != nil || len(data) == 0 {
			return
		}
		if l := new(layout); l.divide(&b, nil) == nil {
			dataplane.Assemble(ruleset.TableID{Name: dataplane.NATTable}, l.byName(), nil)
		}
		b.data[b.entry-1]++
		if second, _, _ := b.digest(); second.sum != first.sum {
			t.Error("a counter changed the sum")
		}
		b.data[0]++
		if second, _, _ := b.digest(); second.sum == first.sum {
			t.Error("an address did not change the sum")
		}
	})
}
