// Package cow is a copy-on-write map of values that know their own keys.
//
// Readers publish a new state after every change, and a state can have a hundred thousand entries. So the map is cut
// into shards, and an edit copies only the shard that it touches. Two versions share the rest, which [Diff] skips.
//
//	b := before.Edit()
//	b.Put(chain)
//	after := b.Freeze() // before is as it was
//	cow.Diff(before, after, changed) // calls changed once
package cow

import (
	"cmp"
	"iter"
	"slices"

	"github.com/cespare/xxhash/v2"
)

const shardCount = 256

// Value is a pointer to something whose ID, its key, never changes.
type Value interface {
	comparable
	ID() string
}

type entry[V Value] struct {
	hash  uint64
	value V
}

// shard is sorted by hash, and then by ID. It takes a third of the memory of a Go map.
type shard[V Value] struct{ entries []entry[V] }

// Map is an immutable map. The zero value is empty.
type Map[V Value] struct {
	shards *[shardCount]*shard[V]
	size   int
}

func (m Map[V]) entries(i int) []entry[V] {
	if m.shards == nil || m.shards[i] == nil {
		return nil
	}
	return m.shards[i].entries
}

func shardOf(hash uint64) int { return int(hash % shardCount) }

// search returns where a key is, or belongs.
func search[V Value, K string | []byte](entries []entry[V], hash uint64, key K) (at int, found bool) {
	for end := len(entries); at < end; {
		if middle := (at + end) / 2; entries[middle].hash < hash {
			at = middle + 1
		} else {
			end = middle
		}
	}
	for ; at < len(entries) && entries[at].hash == hash; at++ {
		if id := entries[at].value.ID(); id >= string(key) {
			return at, id == string(key)
		}
	}
	return at, false
}

func get[V Value, K string | []byte](m Map[V], hash uint64, key K) (v V) {
	entries := m.entries(shardOf(hash))
	if at, found := search(entries, hash, key); found {
		return entries[at].value
	}
	return v
}

// Len returns the number of keys.
func (m Map[V]) Len() int { return m.size }

// Get returns the value for key, or nil.
func (m Map[V]) Get(key string) V { return get(m, xxhash.Sum64String(key), key) }

// GetBytes is Get without the cost of making a string.
func (m Map[V]) GetBytes(key []byte) V { return get(m, xxhash.Sum64(key), key) }

// All yields every entry, in no useful order.
func (m Map[V]) All() iter.Seq2[string, V] {
	return func(yield func(string, V) bool) {
		for i := 0; i < shardCount && m.size > 0; i++ {
			for _, e := range m.entries(i) {
				if !yield(e.value.ID(), e.value) {
					return
				}
			}
		}
	}
}

// Diff calls fn for each key whose value differs between two maps. An absent key's value is nil.
func Diff[V Value](before, after Map[V], fn func(key string, before, after V)) {
	if before.shards == after.shards {
		return
	}
	for i := range shardCount {
		if before.shards == nil || after.shards == nil || before.shards[i] != after.shards[i] {
			diffShard(before.entries(i), after.entries(i), fn)
		}
	}
}

func diffShard[V Value](before, after []entry[V], fn func(key string, before, after V)) {
	for len(before) > 0 || len(after) > 0 {
		order := cmp.Compare(len(after), len(before)) // which holds when one of them has run out
		if len(before) > 0 && len(after) > 0 {
			b, a := before[0], after[0]
			if order = cmp.Compare(b.hash, a.hash); order == 0 && b.value != a.value {
				order = cmp.Compare(b.value.ID(), a.value.ID())
			}
		}
		var was, is, none V
		if order <= 0 {
			was, before = before[0].value, before[1:]
		}
		if order >= 0 {
			is, after = after[0].value, after[1:]
		}
		switch {
		case was == is:
		case is == none:
			fn(was.ID(), was, is)
		default:
			fn(is.ID(), was, is)
		}
	}
}

// Builder makes new Maps out of an old one. Its embedded Map shows the edits
// so far; only what Freeze returns may be kept. The zero value is empty.
type Builder[V Value] struct {
	Map[V]
	owned *[shardCount]bool // the shards that no frozen Map shares; nil when the array is shared too
}

// Edit returns a Builder that starts from m.
func (m Map[V]) Edit() Builder[V] { return Builder[V]{Map: m} }

// Put stores a value under its ID.
func (b *Builder[V]) Put(v V) {
	key := v.ID()
	hash := xxhash.Sum64String(key)
	s := b.own(shardOf(hash))
	if at, found := search(s.entries, hash, key); found {
		s.entries[at].value = v
	} else {
		s.entries, b.size = slices.Insert(s.entries, at, entry[V]{hash, v}), b.size+1
	}
}

// Delete removes a key, if it is there.
func (b *Builder[V]) Delete(key string) {
	hash := xxhash.Sum64String(key)
	if at, found := search(b.entries(shardOf(hash)), hash, key); found {
		s := b.own(shardOf(hash))
		s.entries, b.size = slices.Delete(s.entries, at, at+1), b.size-1
	}
}

func (b *Builder[V]) own(i int) *shard[V] {
	if b.owned == nil {
		shards := new([shardCount]*shard[V])
		if b.shards != nil {
			*shards = *b.shards
		}
		b.shards, b.owned = shards, new([shardCount]bool)
	}
	if !b.owned[i] {
		b.shards[i], b.owned[i] = &shard[V]{slices.Clone(b.entries(i))}, true
	}
	return b.shards[i]
}

// Freeze returns the map as it is now. Later edits leave that copy alone.
func (b *Builder[V]) Freeze() Map[V] {
	b.owned = nil
	return b.Map
}
