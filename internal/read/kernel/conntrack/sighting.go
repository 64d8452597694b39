package conntrack

import (
	"slices"
	"time"
)

// sighting is which entries one pass saw, by their ids. Its size doesn't depend on how many there were.
type sighting struct {
	at       time.Time
	answered filter
	// waiting holds the first maxWaiting of the recent ones that had no reply.
	waiting map[uint32]bool
}

const maxWaiting = 4096

func (s *sighting) wait(id uint32) {
	if len(s.waiting) < maxWaiting {
		s.waiting[id] = true
	}
}

// sightings holds the passes that a later one may need, oldest first.
type sightings []*sighting

// oldAfter is how long ago a pass must be to stand for the start of the window. It is shorter than that, since a
// connection may be a whole interval old when it is first seen, and must be old within a minute at any interval.
const oldAfter = 18 * time.Second

// begin returns the dating for a pass that starts at some time, and drops the passes that are no longer needed.
func (all *sightings) begin(now time.Time, t *timeouts) *dating {
	d := &dating{timeouts: t, now: &sighting{at: now, waiting: map[uint32]bool{}}}
	for _, s := range *all {
		if now.Sub(s.at) > patience {
			d.last = s
		}
		if now.Sub(s.at) >= oldAfter {
			d.old = s
		}
	}
	*all = slices.Delete(*all, 0, max(slices.Index(*all, d.old), 0))
	return d
}

// filter is a Bloom filter. It takes a new connection for an old one once in 400 times beside 100,000 that are open,
// and once in two beside a million. That connection then goes uncounted.
type filter [filterBits / 64]uint64

const filterBits = 1 << 21 // 256 KiB

// positions cuts an id's three bits out of one product, whose factor is 2⁶⁴ divided by the golden ratio.
func positions(id uint32) [3]uint64 {
	hash := uint64(id) * 0x9e3779b97f4a7c15
	return [3]uint64{hash >> 43, hash >> 22 % filterBits, hash >> 1 % filterBits}
}

func (f *filter) add(id uint32) {
	for _, bit := range positions(id) {
		f[bit/64] |= 1 << (bit % 64)
	}
}

func (f *filter) has(id uint32) bool {
	for _, bit := range positions(id) {
		if f[bit/64]&(1<<(bit%64)) == 0 {
			return false
		}
	}
	return true
}
