package legacy

import (
	"encoding/binary"
	"slices"
	"testing"

	"proxyhealth_exporter/internal/inet"
)

func FuzzDigest(f *testing.F) {
	a := abiOf(inet.IPv4)
	entry := make([]byte, a.entry+matchHeader)
	binary.NativeEndian.PutUint16(entry[a.offsets:], uint16(len(entry)))
	binary.NativeEndian.PutUint16(entry[a.offsets+2:], uint16(len(entry)))
	f.Add(entry)
	f.Add(slices.Concat(entry, entry[:a.entry]))
	f.Fuzz(func(t *testing.T, blob []byte) {
		blob = slices.Clone(blob)
		first, err := a.digestBlob(blob)
		if err != nil || len(blob) == 0 {
			return
		}
		blob[a.entry-1]++
		if second, _ := a.digestBlob(blob); second.sum != first.sum {
			t.Error("a counter changed the sum")
		}
		blob[0]++
		if second, _ := a.digestBlob(blob); second.sum == first.sum {
			t.Error("an address did not change the sum")
		}
	})
}
