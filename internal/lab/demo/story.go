package main

import (
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

const (
	exporterAddr = "127.0.0.1:19249"
	staleAfter   = 5 * time.Second
	// web's pods are replaced during the story.
	oldPod, newPod = 0, 10
)

type story struct {
	t        lab.TB
	cluster  *lab.Cluster
	proxy    *lab.Proxy
	exporter *lab.Exporter
}

// tell runs the demonstration, and leaves IPv6 broken. All that it prints is read from the running programs.
func tell(t lab.TB, backend lab.Backend) *story {
	fmt.Printf("\n1. Start etcd, kube-apiserver, kube-proxy (%s) and the exporter in a private\n"+
		"   network namespace, with three dual-stack Services.\n", backend)
	c := lab.New(t)
	c.ServeEndpoints(t, lab.TargetPort)
	shop := lab.Service("shop")
	shop.Spec.Type = corev1.ServiceTypeNodePort
	c.Apply(t, shop, lab.Slice("shop", inet.IPv4, 1, 2), lab.Slice("shop", inet.IPv6, 1, 2))
	c.Apply(t, lab.Service("db"), lab.Slice("db", inet.IPv4, 3), lab.Slice("db", inet.IPv6, 3))
	c.Apply(t, lab.Service("web"), lab.Slice("web", inet.IPv4, oldPod), lab.Slice("web", inet.IPv6, oldPod))
	s := &story{t: t, cluster: c}
	s.proxy = c.StartProxy(t, lab.ProxyOptions{Backend: backend})
	s.exporter = c.StartExporter(t, lab.ExporterOptions{Addr: exporterAddr, StaleAfter: staleAfter})
	s.show(s.exporter.Await(t, lab.Healthy, lab.Healthy), oldPod)

	fmt.Printf("\n2. Make kube-proxy's IPv6 writes fail, and replace the pod behind the Service web.\n"+
		"   The exporter allows a change %v to reach the kernel (60s by default).\n", staleAfter)
	s.proxy.FailWrites(t, inet.IPv6)
	c.Apply(t, lab.Slice("web", inet.IPv4, newPod), lab.Slice("web", inet.IPv6, newPod))
	s.show(s.exporter.Await(t, lab.Healthy, lab.Stale), newPod)

	fmt.Println("\n3. The same in /metrics:")
	fmt.Println()
	_, page := s.exporter.Get(t, "/metrics")
	for line := range strings.Lines(page) {
		name, _, _ := strings.Cut(line, "{")
		switch name {
		case "proxyhealth_family_state", "proxyhealth_mismatch_info", "proxyhealth_mismatches_overdue":
			if !strings.HasSuffix(line, " 0\n") {
				fmt.Print("    ", line)
			}
		}
	}

	fmt.Println("\n4. Follow a connection to web, rule by rule.")
	s.trace("web")

	fmt.Println("\n5. Empty one of kube-proxy's chains behind its back, and ask the exporter what happened.")
	s.emptyChain(backend, "db")
	s.latestDamage()
	return s
}

// show prints where real connections to web go, and what each health check says.
func (s *story) show(h lab.Health, wantPod int) {
	fmt.Println()
	for _, f := range inet.Families() {
		frontend := s.cluster.Frontend(s.t, "web", f)
		reached, err := s.cluster.Pod.Reach(frontend, 5*time.Second)
		if err != nil {
			s.t.Fatalf("connect to %v: %v", frontend, err)
		}
		pod := "the live pod"
		if reached.Addr() != lab.EndpointIP(f, wantPod) {
			pod = "THE DELETED POD"
		}
		fmt.Printf("    web over %v reaches %s, %v\n", f, pod, reached.Addr())
	}
	code, _ := s.proxy.Healthz(s.t)
	fmt.Printf("\n    kube-proxy /healthz  %d\n    exporter   /healthz  %d\n", code, h.Code)
	for _, f := range inet.Families() {
		family := h.Family(f)
		fmt.Printf("        %v  %s", f, family.State)
		if len(family.Reasons) > 0 {
			fmt.Printf(" for %.0fs: %s", family.LagSeconds, strings.Join(family.Reasons, ", "))
		}
		fmt.Println()
	}
}
