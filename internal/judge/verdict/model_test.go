package verdict

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/iptsave"
)

// The model's clock advances in ticks, of which stale-after has this many.
const limit = 40

// A state is the one endpoint of a Service. 0 stands for no Service, and bogus is never asked for.
type state uint8

const bogus state = 255

const maxServices = 3

// states holds one for each Service.
type states [maxServices]state

func between(r *rand.Rand, least, most int) int { return least + r.IntN(most-least+1) }

// A workload returns a Service's state at each tick.
type workload func(tick int, last state) state

// newWorkload returns an idle Service, one that rolls on to new endpoints and is sometimes deleted, or one that flaps.
func newWorkload(r *rand.Rand) workload {
	next := 1
	switch r.IntN(4) {
	case 0:
		return func(_ int, last state) state { return last }
	case 1:
		longest := []int{2, limit / 2, 3 * limit}[r.IntN(3)]
		fresh := state(1)
		return func(tick int, last state) state {
			if tick < next {
				return last
			}
			if next = tick + between(r, 1, longest); r.IntN(20) == 0 {
				return 0
			}
			fresh = fresh%(bogus-1) + 1
			return fresh
		}
	}
	// It spends up to stale-after away from its first state, and often only a moment there.
	away, home := between(r, 1, limit), between(r, 1, []int{1, 3, limit}[r.IntN(3)])
	return func(tick int, last state) state {
		switch {
		case tick < next:
			return last
		case last == 1:
			next = tick + away + r.IntN(2)
			return 2
		}
		next = tick + home + r.IntN(2)
		return 1
	}
}

// A proxy returns what the kernel holds at a tick, given what the API has held at each tick so far.
type proxy func(tick int, api []states, last states) states

// delayed writes every state, some ticks late.
func delayed(by int) proxy {
	return func(tick int, api []states, _ states) states { return api[max(tick-by, 0)] }
}

// syncing writes the latest state now and then, skipping those between. Each change is covered within some ticks.
func syncing(r *rand.Rand, within int) proxy {
	var start, end int
	return func(tick int, api []states, last states) states {
		if tick < end {
			return last
		}
		written := api[start]
		start, end = tick, tick+between(r, 1, max(within/2, 1))
		return written
	}
}

func workingProxy(r *rand.Rand) proxy {
	if r.IntN(2) == 0 {
		return delayed(r.IntN(limit/2 + 1))
	}
	return syncing(r, between(r, 2, limit/2))
}

func frozen(_ int, _ []states, last states) states { return last }

// faultyProxy works until some tick, and then for a while is frozen, late, or has its rules edited.
func faultyProxy(r *rand.Rand, from, until int) proxy {
	working, fault := workingProxy(r), proxy(frozen)
	switch r.IntN(4) {
	case 0:
		late := between(r, limit, 5*limit)
		fault = func(tick int, api []states, last states) states {
			if tick-late < from {
				return last
			}
			return api[tick-late]
		}
	case 1:
		edited := r.IntN(maxServices)
		fault = func(tick int, api []states, last states) states {
			last = working(tick, api, last)
			last[edited] = bogus
			return last
		}
	}
	return func(tick int, api []states, last states) states {
		if from <= tick && tick < until {
			return fault(tick, api, last)
		}
		return working(tick, api, last)
	}
}

func nameOf(i int) service.Name { return service.Name{Namespace: "model", Name: string(rune('a' + i))} }

// changesOf returns what the API sends when a Service goes from one state to another.
func changesOf(i int, from, to state) []service.Change {
	ports := []service.Port{{Protocol: inet.TCP, Port: 80}}
	svc := service.Change{Deleted: to == 0, Service: &service.Service{
		Name: nameOf(i), Ports: ports, ClusterIPs: inet.PerFamily[netip.Addr]{netip.AddrFrom4([4]byte{10, 96, 0, byte(i + 1)})},
	}}
	slice := service.Change{Slice: &service.Slice{
		Name: nameOf(i).Name, Service: nameOf(i), Ports: ports,
		Endpoints: []service.Endpoint{{Addr: netip.AddrFrom4([4]byte{10, 0, byte(i), byte(to)}), Ready: true}},
	}}
	switch {
	case to == 0:
		return []service.Change{svc}
	case from == 0:
		return []service.Change{slice, svc}
	}
	return []service.Change{slice}
}

// tableOf returns the nat table for what the kernel holds, sharing what it can with the last one.
func tableOf(kernel states, last *ruleset.Table) *ruleset.Table {
	lines := strings.Split("-P PREROUTING ACCEPT\n-P OUTPUT ACCEPT\n-N KUBE-SERVICES\n"+
		"-A PREROUTING -j KUBE-SERVICES\n-A OUTPUT -j KUBE-SERVICES", "\n")
	for i, s := range kernel {
		if s != 0 {
			lines = append(lines, fmt.Sprintf(
				`-A KUBE-SERVICES -d 10.96.0.%d/32 -p tcp --dport 80 -m comment --comment "%v cluster IP" -j DNAT --to-destination 10.0.%d.%d:80`,
				i+1, nameOf(i), i, s))
		}
	}
	listing, err := iptsave.ParseListing(lines)
	if err == nil {
		last, err = listing.Table(ruleset.TableID{Engine: ruleset.XTables, Name: "nat"}, last)
	}
	if err != nil {
		panic(err)
	}
	return last
}
