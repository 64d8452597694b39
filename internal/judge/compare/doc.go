// Package compare keeps what the API calls for beside what the kernel does, for one IP family, and measures how long
// each difference has lasted.
//
// A difference alone means little, since kube-proxy is always a moment behind. What counts is whether the kernel makes
// progress. Say that a Service's endpoint goes from A to B, and then to C. A kernel that still holds A has been wrong
// since the first change. One that has moved on to B has been wrong only since the second. So the package remembers
// each Service's recent states, and dates a [Mismatch] from the end of the last one that the kernel reached.
//
//	c := compare.New(inet.IPv4, nil)
//	for s := range snapshots {
//		c.CatchUp(s.API.Cluster)
//		summary := c.Compare(compare.Input{Snapshot: s, StaleAfter: time.Minute})
//		// ...
//	}
//
// It finds facts and leaves the conclusion to package verdict. It reads no clock, does work in proportion to what
// changed, and is for one goroutine.
//
// # Flapping
//
// When an endpoint flaps, the API keeps coming back to what a stuck kernel holds. That is no progress, so only the time
// of agreement is taken off the age. The mismatch ends once an agreement has lasted for its age, or for half of
// stale-after. A working kube-proxy can skip short-lived states too. So such a mismatch is proven only if a change that
// the kernel missed stood for half of stale-after, or if its age reaches four stale-afters.
//
// # Memory
//
// A Service's earlier states are kept for two stale-afters and 30 s, as the API objects that they came from, and in at
// most 16 MiB for each family. If one that may have mattered was dropped early, the family is unknown rather than
// stale.
//
// # Several backends
//
// The one in use is that of the mode that kube-proxy names and, within a mode, the one nearest to the API. The others
// are leftovers, and wrong only where they take traffic.
package compare
