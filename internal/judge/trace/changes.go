package trace

import (
	"maps"
	"reflect"
	"slices"

	"github.com/cespare/xxhash/v2"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/cow"
	"proxyhealth_exporter/internal/node/ruleset"
)

// dep is a digest of something that a trace looked at. When that changes the
// trace is repeated, so a collision costs only time.
type dep uint32

func tableDep(id ruleset.TableID, kind uint64, name string) dep {
	return dep((xxhash.Sum64String(name) + xxhash.Sum64String(id.Name)*(2*(kind<<2|uint64(id.Engine))+1)) >> 32)
}

// nameDep stands for the rules of an indexed chain that have no key.
func nameDep(id ruleset.TableID, chain string) dep { return tableDep(id, 0, chain) }

// orderDep stands for any change to a chain's rules.
func orderDep(id ruleset.TableID, chain string) dep { return tableDep(id, 1, chain) }

// setDep stands for any change to a set.
func setDep(id ruleset.TableID, set string) dep { return tableDep(id, 2, set) }

// elementDep stands for one key, in every set.
func elementDep(key []byte) dep { return dep(xxhash.Sum64(key)) }

// placeDep stands for any rewrite of a chain, since even the same rules then have new handles.
func placeDep(id ruleset.TableID, chain string) dep { return tableDep(id, 4, chain) }

// changes is what differs between two sets of tables.
type changes struct {
	deps map[dep]bool
	// sieve answers most questions about deps without hashing.
	sieve [64]uint64
	// everything is set when every trace is void, and declarations when frontends may have come or gone.
	everything, declarations bool
	// others is set when another program's rules or sets have changed, which may make or end any block.
	// rewritten is also set when they are the same again, which only changes the handles that a block names.
	others, rewritten bool
}

func (c *changes) add(d dep) {
	c.deps[d] = true
	c.sieve[d>>6%64] |= 1 << (d % 64)
}

func (c *changes) voids(row *Row) bool {
	return c.everything || row.rules == nil || slices.ContainsFunc(row.deps, func(d dep) bool {
		return c.sieve[d>>6%64]&(1<<(d%64)) != 0 && c.deps[d]
	})
}

// absorb adopts the tables, and returns how they differ from the last.
func (t *Tracer) absorb(tables map[ruleset.TableID]*ruleset.Table) *changes {
	c := &changes{deps: map[dep]bool{}, everything: t.exhausted != nil}
	for id, table := range tables {
		if old := t.tables[id]; old == nil {
			t.diffTable(&ruleset.Table{ID: id}, table, c)
		} else if old != table {
			t.diffTable(old, table, c)
		}
	}
	for id, old := range t.tables {
		if tables[id] == nil {
			t.diffTable(old, &ruleset.Table{ID: id}, c)
			delete(t.bases, id)
			delete(t.fixed, id)
		}
	}
	t.tables, t.ipvs, t.exhausted = tables, tables[t.ipvsID], nil
	ownership := dataplane.OwnershipOf(t.backend, t.site.Family, slices.Collect(maps.Values(tables)))
	c.others = c.others || ownership != t.ownership
	c.everything, t.ownership = c.everything || ownership != t.ownership, ownership
	t.callees = nil
	hooked := t.findHooked()
	c.everything = c.everything || !hooked.sameForProxy(t.hooked)
	c.others = c.others || len(hooked.all) != len(t.hooked.all)
	t.hooked = hooked
	return c
}

func toggle(names []string, name string, present bool) []string {
	switch i := slices.Index(names, name); {
	case present && i < 0:
		return append(names, name)
	case !present && i >= 0:
		return slices.Delete(names, i, i+1)
	}
	return names
}

func (t *Tracer) diffTable(before, after *ruleset.Table, c *changes) {
	id := after.ID
	own := dataplane.BackendOf(id) == t.backend
	// With no rows there is nothing to void, and the first update brings every chain.
	add := c.add
	if len(t.rows) == 0 {
		add = func(dep) {}
	}
	cow.Diff(before.Chains, after.Chains, func(name string, old, chain *ruleset.Chain) {
		fixed := own && dataplane.RoleOf(id, name) == dataplane.Fixed
		t.bases[id] = toggle(t.bases[id], name, chain != nil && chain.Base != nil)
		if fixed {
			t.fixed[id] = toggle(t.fixed[id], name, chain != nil)
		}
		add(placeDep(id, name))
		same := old != nil && chain != nil && ruleset.SameRules(old.Rules, chain.Rules)
		if !same {
			add(orderDep(id, name))
		}
		if !own || dataplane.RoleOf(id, name) == dataplane.Foreign {
			c.rewritten, c.others = true, c.others || !same || !reflect.DeepEqual(old.Base, chain.Base)
		}
		delete(t.indexes, indexKey{old, forBlocks})
		t.diffIndex(id, old, chain, nameDep(id, name), func(d dep) {
			add(d)
			c.declarations = c.declarations || fixed
		})
	})
	cow.Diff(before.Sets, after.Sets, func(name string, old, set *ruleset.Set) {
		add(setDep(id, name))
		c.others = c.others || !own
		var was, is cow.Map[*ruleset.Element]
		if old != nil {
			was = old.Keyed
		}
		if set != nil {
			is = set.Keyed
			c.everything = c.everything || old != nil && old.Interval != set.Interval
		}
		cow.Diff(was, is, func(key string, _, _ *ruleset.Element) {
			add(elementDep([]byte(key)))
			c.everything = c.everything || key == "" // a catch-all
			c.declarations = c.declarations || own
		})
	})
}

// diffIndex moves an index to a chain's next form, and calls changed for what traces would see differently.
func (t *Tracer) diffIndex(id ruleset.TableID, old, chain *ruleset.Chain, whole dep, changed func(dep)) {
	x := t.indexes[indexKey{old, forProxy}]
	delete(t.indexes, indexKey{old, forProxy})
	switch {
	case old != nil && chain != nil && ruleset.SameRules(old.Rules, chain.Rules):
		if x != nil {
			x.chain, t.indexes[indexKey{chain, forProxy}] = chain, x
		}
	case x != nil && chain != nil:
		if y := x.spliced(id, chain); y != nil {
			t.indexes[indexKey{chain, forProxy}] = y
		}
		differences(x, t.indexOf(id, chain, forProxy), changed)
	default:
		changed(whole)
	}
}
