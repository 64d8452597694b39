// Package gen makes random Services and EndpointSlices, and changes to them,
// with every feature that bears on kube-proxy's rules. It chooses addresses and
// NodePorts itself, so a seed gives the same cluster every time.
//
//	g := gen.New(gen.Options{Seed: gen.Seed(t), Services: 30, Nodes: []string{lab.NodeName}})
//	g.Populate().Run(t, c.API)
//	for range 100 {
//		g.Step().Run(t, c.API)
//	}
package gen

import (
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"proxyhealth_exporter/internal/lab"
)

// SeedEnv names the variable that replays a seed.
const SeedEnv = "LAB_SEED"

// Seed logs and returns a test's seed: that of [SeedEnv], else a random one in
// a long run, else 1, so that an unrelated change never fails on a new seed.
func Seed(t lab.TB) uint64 {
	t.Helper()
	seed := uint64(1)
	if text := os.Getenv(SeedEnv); text != "" {
		var err error
		if seed, err = strconv.ParseUint(text, 10, 64); err != nil {
			t.Fatalf("%s: %v", SeedEnv, err)
		}
	} else if lab.Long() {
		seed = rand.Uint64N(1e9)
	}
	t.Logf("%s=%d", SeedEnv, seed)
	return seed
}

// Options choose a cluster.
type Options struct {
	Seed uint64
	// Services is how many there are at most. The NodePort range has room for 500.
	Services int
	// Nodes are the names that endpoints are local to, and that hints name.
	Nodes []string
}

// Generator holds a cluster's objects as they are after the steps so far.
type Generator struct {
	rng   *rand.Rand
	nodes []string
	apps  []app
}

// An app is a Service and its slices. Its slot fixes its addresses, so a
// Service that replaces another takes them over.
type app struct {
	slot    int
	name    string
	service *corev1.Service // nil while deleted
	slices  []*discoveryv1.EndpointSlice
	serial  int
}

// New returns a generator of an empty cluster.
func New(o Options) *Generator {
	g := &Generator{rng: rand.New(rand.NewPCG(o.Seed, 0)), nodes: o.Nodes, apps: make([]app, o.Services)}
	for i := range g.apps {
		g.apps[i].slot = i
	}
	return g
}

// A Step is one change to the cluster.
type Step struct {
	// What describes it, for a log.
	What          string
	Delete, Apply []lab.Object
}

// Run makes the change.
func (s Step) Run(t lab.TB, api *lab.API) {
	t.Helper()
	if err := s.Try(api); err != nil {
		t.Fatalf("%v", err)
	}
}

// Try is [Step.Run] for other goroutines than the test's.
func (s Step) Try(api *lab.API) error {
	err := api.TryDelete(s.Delete...)
	if err == nil {
		err = api.TryApply(s.Apply...)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", s.What, err)
	}
	return nil
}

// Populate creates every Service. It comes before the first [Generator.Step].
func (g *Generator) Populate() Step {
	s := Step{What: "populate"}
	for i := range g.apps {
		s.Apply = append(s.Apply, g.create(&g.apps[i])...)
	}
	return s
}

// Step returns the next change, which is most often to an endpoint.
func (g *Generator) Step() Step {
	a := &g.apps[g.rng.IntN(len(g.apps))]
	if a.service == nil {
		orphans := a.objects()
		objects := g.create(a)
		return Step{What: "create " + a.name, Delete: orphans, Apply: objects}
	}
	switch n := g.rng.IntN(20); {
	case n == 0:
		// The slices outlive it, as they do until the garbage collector comes.
		gone := a.service
		a.service = nil
		return Step{What: "delete " + a.name, Delete: []lab.Object{gone}}
	case n == 1:
		old := a.objects()
		objects := g.create(a)
		return Step{What: "replace with " + a.name, Delete: old, Apply: objects}
	case n < 6:
		a.service = g.reconfigure(a)
		return Step{What: "reconfigure " + a.name, Apply: []lab.Object{a.service.DeepCopy()}}
	case n < 8 && len(a.slices) < 6 || len(a.slices) == 0:
		slice := g.addSlice(a, oneOf(g, discoveryv1.AddressTypeIPv4, discoveryv1.AddressTypeIPv6))
		return Step{What: "add slice " + slice.Name, Apply: []lab.Object{slice.DeepCopy()}}
	case n < 9:
		gone := a.slices[0]
		a.slices = a.slices[1:]
		return Step{What: "delete slice " + gone.Name, Delete: []lab.Object{gone}}
	}
	slice := oneOf(g, a.slices...)
	return Step{What: g.edit(a, slice) + " in " + slice.Name, Apply: []lab.Object{slice.DeepCopy()}}
}

func (g *Generator) create(a *app) []lab.Object {
	a.name = fmt.Sprintf("gen-%d%s", a.slot, oneOf(g, "a", "b"))
	a.service, a.slices = g.newService(a), nil
	for _, family := range []discoveryv1.AddressType{discoveryv1.AddressTypeIPv4, discoveryv1.AddressTypeIPv6} {
		// A family that the Service lacks gets slices too.
		for range oneOf(g, 0, 1, 1, 1, 1, 2, 2) {
			g.addSlice(a, family)
		}
	}
	if g.chance(10) {
		g.addSlice(a, discoveryv1.AddressTypeFQDN)
	}
	objects := a.objects()
	g.rng.Shuffle(len(objects), func(i, j int) { objects[i], objects[j] = objects[j], objects[i] })
	return objects
}

func (a *app) objects() []lab.Object {
	var objects []lab.Object
	if a.service != nil {
		objects = append(objects, a.service.DeepCopy())
	}
	for _, s := range a.slices {
		objects = append(objects, s.DeepCopy())
	}
	return objects
}

func (g *Generator) chance(percent int) bool { return g.rng.IntN(100) < percent }

func oneOf[T any](g *Generator, choices ...T) T { return choices[g.rng.IntN(len(choices))] }

func someOf[T any](g *Generator, percent int, choices ...T) []T {
	var chosen []T
	for _, c := range choices {
		if g.chance(percent) {
			chosen = append(chosen, c)
		}
	}
	return chosen
}
