package capture

import (
	"context"
	"maps"
	"regexp"
	"slices"

	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/kernel/ipset"
)

// ReadIPSets adds every ipset that the rules name, from the calling thread's
// network namespace. After an error it still adds those that it could read.
func (e *Evidence) ReadIPSets(ctx context.Context) (err error) {
	named := map[string]bool{}
	option := regexp.MustCompile(` --(?:match|add|del|map)-set (\S+)`)
	for _, listing := range e.IPTables {
		for _, match := range option.FindAllStringSubmatch(listing, -1) {
			named[match[1]] = true
		}
	}
	e.IPSets, err = ipset.Read(ctx, append(e.NFTables.IPSets(), slices.Sorted(maps.Keys(named))...))
	return err
}

// ipsetLookup returns a function that finds a set by its name or its number. Of two alike, it finds the later.
func ipsetLookup(sets []ruleset.IPSet) func(name string) *ruleset.IPSet {
	byName := map[string]*ruleset.IPSet{}
	for i, set := range sets {
		byName[set.Name] = &sets[i]
		if set.Index != nil {
			byName[ruleset.IPSetNumber(*set.Index)] = &sets[i]
		}
	}
	return func(name string) *ruleset.IPSet { return byName[name] }
}
