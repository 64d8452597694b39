// Package cow is a copy-on-write map with string keys. A snapshot of it, and
// the difference between two snapshots, cost in proportion to what changed.
package cow

import (
	"iter"
	"maps"

	"github.com/cespare/xxhash/v2"
)

const shardCount = 256

type shard[V comparable] struct{ entries map[string]V }

// Map is an immutable map. The zero value is empty.
type Map[V comparable] struct {
	shards *[shardCount]*shard[V]
	size   int
}

func shardOf(key string) int { return int(xxhash.Sum64String(key) % shardCount) }

func (m Map[V]) entries(i int) map[string]V {
	if m.shards == nil || m.shards[i] == nil {
		return nil
	}
	return m.shards[i].entries
}

// Len returns the number of keys.
func (m Map[V]) Len() int { return m.size }

// Get returns the value for key, or the zero value.
func (m Map[V]) Get(key string) V { return m.entries(shardOf(key))[key] }

// GetBytes is Get without the cost of making a string.
func (m Map[V]) GetBytes(key []byte) V {
	return m.entries(int(xxhash.Sum64(key) % shardCount))[string(key)]
}

// All yields every entry, in no order.
func (m Map[V]) All() iter.Seq2[string, V] {
	return func(yield func(string, V) bool) {
		for i := 0; i < shardCount && m.size > 0; i++ {
			for k, v := range m.entries(i) {
				if !yield(k, v) {
					return
				}
			}
		}
	}
}

// Diff calls fn for each key whose value differs between two maps. An absent
// key has the zero value.
func Diff[V comparable](before, after Map[V], fn func(key string, before, after V)) {
	if before.shards == after.shards {
		return
	}
	var zero V
	for i := range shardCount {
		if before.shards != nil && after.shards != nil && before.shards[i] == after.shards[i] {
			continue
		}
		b, a := before.entries(i), after.entries(i)
		for k, v := range a {
			if old := b[k]; old != v {
				fn(k, old, v)
			}
		}
		for k, v := range b {
			if _, ok := a[k]; !ok {
				fn(k, v, zero)
			}
		}
	}
}

// Builder makes new Maps out of an old one. Its embedded Map shows the edits
// so far; only what Freeze returns may be kept. The zero value is empty.
type Builder[V comparable] struct {
	Map[V]
	owned *[shardCount]bool // the shards that no frozen Map shares; nil when the array is shared too
}

// Edit returns a Builder that starts from m.
func (m Map[V]) Edit() Builder[V] { return Builder[V]{Map: m} }

// Set stores a value. The zero value deletes the key.
func (b *Builder[V]) Set(key string, v V) {
	i := shardOf(key)
	var zero V
	old := b.entries(i)[key]
	if old == v {
		return
	}
	entries := b.own(i)
	if v == zero {
		delete(entries, key)
		b.size--
		return
	}
	if old == zero {
		b.size++
	}
	entries[key] = v
}

func (b *Builder[V]) own(i int) map[string]V {
	if b.owned == nil {
		shards := new([shardCount]*shard[V])
		if b.shards != nil {
			*shards = *b.shards
		}
		b.shards, b.owned = shards, new([shardCount]bool)
	}
	if !b.owned[i] {
		entries := maps.Clone(b.entries(i))
		if entries == nil {
			entries = map[string]V{}
		}
		b.shards[i], b.owned[i] = &shard[V]{entries}, true
	}
	return b.shards[i].entries
}

// Freeze returns the map as it is now. Later edits leave that copy alone.
func (b *Builder[V]) Freeze() Map[V] {
	b.owned = nil
	return b.Map
}
