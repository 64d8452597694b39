package cluster

import (
	"fmt"
	"maps"
	"net/netip"
	"runtime"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"proxyhealth_exporter/internal/judge/service"
	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

func TestEachEndpointKeepsItsOwnNames(t *testing.T) {
	const f = inet.IPv4
	slice := lab.Slice("web", f, 0, 1, 2, 3, 4, 5, 5, 6)
	for i, ref := range []*corev1.ObjectReference{
		{Kind: KindPod, Name: "skipped"}, {Kind: KindPod, Name: "a/b"}, {Kind: KindPod, Name: strings.Repeat("x", 254)},
		{Kind: "Node", Name: "n"}, {Kind: KindPod, Name: "web-4"}, {Kind: KindPod, Name: "new"}, {Kind: KindPod, Name: "old"}, nil,
	} {
		slice.Endpoints[i].TargetRef = ref
	}
	slice.Endpoints[0].Addresses, slice.Endpoints[6].Conditions.Ready, slice.Endpoints[7].NodeName = nil, new(false), nil
	var objects service.Objects
	objects.Slices[f] = []*service.Slice{Slice(slice, "")}
	want := map[netip.Addr]service.Place{lab.EndpointIP(f, 6): {Ready: true}}
	for i, pod := range []string{"", "", "", "web-4", "new"} {
		want[lab.EndpointIP(f, i+1)] = service.Place{Pod: pod, Node: "elsewhere", Ready: true}
	}
	if got := objects.Places(f); !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

// The cluster has 5,000 dual-stack Services of five pods, on 5,000 nodes with a cloud's long names.
func TestNamesTakeLittleMemory(t *testing.T) {
	const services, allowed = 5000, 3 << 20
	heap := func() int {
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	size := func(name func(e *discoveryv1.Endpoint, pod int)) int {
		before, kept := heap(), make([]*service.Slice, 0, 2*services)
		for i := range cap(kept) {
			slice := lab.Slice("web", inet.Family(i%2), 0, 1, 2, 3, 4)
			for j := range slice.Endpoints {
				name(&slice.Endpoints[j], i/2*5+j)
			}
			kept = append(kept, Slice(slice, ""))
		}
		defer runtime.KeepAlive(kept)
		return heap() - before
	}
	without := size(func(e *discoveryv1.Endpoint, _ int) { e.NodeName = nil })
	with := size(func(e *discoveryv1.Endpoint, pod int) {
		e.NodeName = new(fmt.Sprintf("ip-10-100-%03d-%03d.eu-central-1.compute.internal", pod%services/100, pod%100))
		e.TargetRef = &corev1.ObjectReference{Kind: KindPod, Name: fmt.Sprintf("checkout-api-6d4cf56db6-%05d", pod)}
	})
	if t.Logf("the names take %d KiB", (with-without)>>10); with-without > allowed {
		t.Errorf("that is over %d MiB", allowed>>20)
	}
}
