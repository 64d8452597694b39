package verdict

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

var (
	runs      = flag.Int("runs", 100, "how many simulated nodes TestSimulation runs")
	firstSeed = flag.Uint64("seed", 1, "the seed of the first; each next one has the next number")
)

// ticks is the length of a run.
const ticks = 25 * limit

// run is one simulated node, and the truth about it at each tick so far.
type run struct {
	r           *rand.Rand
	api, kernel []states
	*exporter
	// These say whether kube-proxy, and the exporter's readers, work throughout.
	proxyWorks, readersWork bool
	log                     []Ground
}

// tally counts how often each property was put to the test.
type tally struct {
	simulated                          time.Duration
	stuck, flapping, late, blind, calm int
}

// TestSimulation checks the verdict's promises against the truth of a model, on a clock of its own.
func TestSimulation(t *testing.T) {
	var (
		mu    sync.Mutex
		wg    sync.WaitGroup
		total tally
	)
	workers, start := runtime.GOMAXPROCS(0), time.Now()
	for worker := range workers {
		wg.Go(func() {
			for i := worker; i < *runs && !t.Failed(); i += workers {
				seed := *firstSeed + uint64(i)
				n, err := simulate(seed)
				if err != nil {
					t.Errorf("replay with -args -runs=1 -seed=%d: %v", seed, err)
				}
				mu.Lock()
				total = tally{
					total.simulated + n.simulated, total.stuck + n.stuck, total.flapping + n.flapping,
					total.late + n.late, total.blind + n.blind, total.calm + n.calm,
				}
				mu.Unlock()
			}
		})
	}
	wg.Wait()
	t.Logf("%.0f hours in %.1f s: %+v", total.simulated.Hours(), time.Since(start).Seconds(), total)
	if *runs >= 100 && min(total.stuck, total.flapping, total.late, total.blind, total.calm) == 0 {
		t.Error("some property was never put to the test")
	}
}

// TestRareSimulations replays cases that take tens of thousands of runs to come up. A change to the model needs new seeds.
func TestRareSimulations(t *testing.T) {
	for name, seed := range map[string]uint64{
		"reads resume while a flapping endpoint agrees":        13121,
		"a late read shows a state from before the mismatch":   43260,
		"the watch goes down while a flapping endpoint agrees": 50241,
	} {
		if _, err := simulate(seed); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func simulate(seed uint64) (tally, error) {
	r := rand.New(rand.NewPCG(seed, 0))
	staleAfter := []time.Duration{6 * time.Second, time.Minute, MaxDefaultStaleAfter}[r.IntN(3)]
	n := &run{r: r, api: []states{{1, 1, 1}}, proxyWorks: r.IntN(3) == 0, readersWork: r.IntN(2) == 0}
	n.kernel, n.exporter = slices.Clone(n.api), newExporter(r, staleAfter, n.api[0])
	workloads := [maxServices]workload{newWorkload(r), newWorkload(r), func(_ int, last state) state { return last }}
	kubeProxy := workingProxy(r)
	if from := r.IntN(ticks / 2); !n.proxyWorks {
		kubeProxy = faultyProxy(r, from, from+between(r, limit, ticks/2))
	}
	if !n.readersWork {
		n.spoil(r, ticks)
	}

	count := tally{simulated: n.at(ticks).Sub(n.at(0))}
	for tick := 1; tick <= ticks; tick++ {
		next := n.api[tick-1]
		for i, w := range workloads {
			next[i] = w(tick, next[i])
		}
		n.api = append(n.api, next)
		n.kernel = append(n.kernel, kubeProxy(tick, n.api, n.kernel[tick-1]))
		n.step(r, tick, n.api, n.kernel)
		n.log = append(n.log, n.family.Ground)
		if broken := n.check(tick, &count); broken != "" {
			return count, fmt.Errorf("at tick %d: %s\n%s", tick, broken, n.describe(tick))
		}
	}
	if most := ticks/(limit/2) + n.family.driftAllowance(); n.readersWork && n.confirm.requests > most {
		return count, fmt.Errorf("%d confirmations, want at most %d", n.confirm.requests, most)
	}
	return count, nil
}

// driftAllowance is how many confirmations drift can account for.
func (f Family) driftAllowance() int { return 2 * int(f.DriftEvents) }

// check returns the promise that the verdict breaks at a tick, or "".
func (n *run) check(tick int, count *tally) string {
	state, window := n.family.State(), spell{tick - 2*limit + 1, tick + 1}
	if n.proxyWorks && n.readersWork {
		if count.calm++; state == Stale {
			return "wrongly red"
		}
		// What is wrong at the start has no known age, and takes a while to be seen to end.
		if tick > 2*limit && state != Healthy && !n.mayBeUnknown(tick) {
			return fmt.Sprintf("%s, though kube-proxy and the readers work", state)
		}
	}
	if window.from < 1 {
		return ""
	}
	if min(n.exporter.kernel.asOf, n.exporter.api.asOf) < window.from {
		if count.blind++; state.Passes() {
			return "wrongly green, on old evidence"
		}
	}
	for i := range maxServices {
		wrong, progress, wanted := 0, false, false
		for t := window.from; t < window.until; t++ {
			if n.kernel[t][i] != n.api[t][i] {
				wrong++
			}
			progress = progress || n.kernel[t][i] != n.kernel[t-1][i] && n.kernel[t][i] != bogus
			wanted = wanted || n.api[t][i] == n.kernel[tick][i]
		}
		switch {
		case progress && !wanted:
			count.late++
			if n.readersWork && wrong == 2*limit && n.longLate(tick, i) && state != Stale {
				return fmt.Sprintf("not stale, though Service %d is long behind", i)
			}
		case progress || 10*wrong < 9*2*limit:
		case wrong == 2*limit:
			if count.stuck++; state.Passes() || n.readersWork && state != Stale {
				return fmt.Sprintf("%s, though Service %d is stuck", state, i)
			}
		default:
			if count.flapping++; state.Passes() {
				return fmt.Sprintf("wrongly green, though Service %d is nearly always wrong", i)
			}
		}
	}
	return ""
}

// mayBeUnknown reports whether a working node's verdict is rightly unknown. The absence of a Service
// that is deleted again and again can't be dated, so a read that shows it may be of any age.
func (n *run) mayBeUnknown(tick int) bool {
	lacksOne := func(s states) bool { return slices.Contains(s[:], 0) }
	return n.family.Ground == MaybeOverdue && slices.ContainsFunc(n.api[max(tick-2*limit, 0):], lacksOne)
}

// longLate reports whether, for two stale-afters, the kernel has held only states that were that old.
func (n *run) longLate(tick, i int) bool {
	for held := max(tick-2*limit, 0); held <= tick; held++ {
		for t := max(held-2*limit, 0); t <= min(held+limit/2, tick); t++ {
			if n.api[t][i] == n.kernel[held][i] {
				return false
			}
		}
	}
	return true
}

// describe lists the last ticks at which anything changed.
func (n *run) describe(tick int) string {
	var b strings.Builder
	k, a, c := n.exporter.kernel, n.exporter.api, n.confirm
	fmt.Fprintf(&b, "stale-after %v; reads every %d for %d, failing %v, silent %v; API %d late, out %v; confirmations %d, failing %v\n",
		n.staleAfter, k.gap, k.takes, k.fails, k.silent, a.delay, a.outage, c.slowest, c.fails)
	for t := max(tick-3*limit, 2); t <= tick; t++ {
		if n.api[t] != n.api[t-1] || n.kernel[t] != n.kernel[t-1] || n.log[t-1] != n.log[t-2] {
			fmt.Fprintf(&b, "%d: API %v, kernel %v, ground %d\n", t, n.api[t], n.kernel[t], n.log[t-1])
		}
	}
	return b.String()
}
