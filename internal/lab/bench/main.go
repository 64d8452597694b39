// Command bench measures the exporter beside kube-proxy and the stock dump
// tools, and prints the tables of docs/performance.md.
package main

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/lab/vm"
)

// part is one table, or one for each size.
type part string

const (
	plainPart    part = "plain"
	syncPart     part = "sync"
	filesPart    part = "files"
	whatIfPart   part = "whatif"
	awkwardPart  part = "awkward"
	widePart     part = "wide"
	foreignPart  part = "foreign"
	firewallPart part = "firewall"
	ipvsPart     part = "ipvs"
)

type settings struct {
	parts                  []part
	sizes                  []int
	backends               []lab.Backend
	idle, churn, syncLimit time.Duration
	streaming              bool
}

func (s settings) wants(p part) bool { return slices.Contains(s.parts, p) }

// listFlag defines a flag of values separated by commas.
func listFlag[T any](list *[]T, name, usage string, parse func(string) (T, error)) {
	flag.Func(name, fmt.Sprint(usage, ", separated by commas (default ", *list, ")"), func(text string) error {
		*list = nil
		for word := range strings.SplitSeq(text, ",") {
			value, err := parse(word)
			if err != nil {
				return err
			}
			*list = append(*list, value)
		}
		return nil
	})
}

func oneOf[T ~string](known []T) func(string) (T, error) {
	return func(word string) (T, error) {
		if !slices.Contains(known, T(word)) {
			return "", fmt.Errorf("%q is not one of %v", word, known)
		}
		return T(word), nil
	}
}

func parseSize(word string) (int, error) {
	n, err := strconv.Atoi(word)
	if err != nil || n < 2 || n > maxServices {
		return 0, fmt.Errorf("%q is not a number from 2 to %d", word, maxServices)
	}
	return n, nil
}

func parseFlags() settings {
	s := settings{
		parts: []part{plainPart, syncPart, filesPart, whatIfPart, awkwardPart, widePart, foreignPart, firewallPart, ipvsPart},
		sizes: []int{500, 5000}, backends: lab.Backends(),
	}
	listFlag(&s.parts, "parts", "tables to make", oneOf(s.parts))
	listFlag(&s.sizes, "sizes", "numbers of dual-stack Services", parseSize)
	listFlag(&s.backends, "backends", "backends to measure", oneOf(s.backends))
	flag.DurationVar(&s.idle, "idle", 2*time.Minute, "how long to watch the idle exporter; Go collects garbage every two minutes")
	flag.DurationVar(&s.churn, "churn", 20*time.Second, "how long each round of churn lasts")
	flag.DurationVar(&s.syncLimit, "sync-limit", 10*time.Minute, "when to give up narrowing an interval of the part sync")
	flag.BoolVar(&s.streaming, "streaming", false, "use an API server that can stream lists")
	flag.Parse()
	slices.Sort(s.sizes)
	return s
}

func main() {
	s := parseFlags()
	lab.Isolate()
	if vm.Inside() {
		os.Exit(lab.Run(s.ipvsGuest))
	}
	code := lab.Run(s.bySize)
	measures := map[part]func(lab.TB){widePart: s.wide, foreignPart: s.foreign, firewallPart: s.firewalls, ipvsPart: s.ipvs}
	for _, p := range s.parts {
		if measure := measures[p]; measure != nil {
			code |= lab.Run(measure)
		}
	}
	os.Exit(code)
}

// bySize makes the parts that share one growing cluster. All but plain and sync use the largest size.
func (s settings) bySize(t lab.TB) {
	if !slices.ContainsFunc([]part{plainPart, syncPart, filesPart, whatIfPart, awkwardPart}, s.wants) {
		return
	}
	w := newWorkload(t, s.streaming)
	for _, size := range s.sizes {
		w.grow(t, size)
		if s.wants(plainPart) {
			s.table(t, fmt.Sprint(size, " Services"), func(t lab.TB, b lab.Backend) column { return s.plain(t, w, b) })
		}
		if s.wants(syncPart) {
			s.table(t, fmt.Sprint("Syncs at ", size, " Services"), func(t lab.TB, b lab.Backend) column { return s.sync(t, w, b) })
		}
	}
	if s.wants(filesPart) {
		s.files(t, w)
	}
	if s.wants(whatIfPart) {
		s.table(t, fmt.Sprint("What if, at ", w.services, " Services"), w.whatIf)
	}
	if s.wants(awkwardPart) {
		w.addLargeService(t)
		s.table(t, "The awkward shape", func(t lab.TB, b lab.Backend) column { return s.awkward(t, w, b) })
	}
}
