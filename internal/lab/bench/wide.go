package main

import (
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// wide measures one IPv4 Service of 100 ports and 50 external IPs, whose three pods are replaced each second.
func (s settings) wide(t lab.TB) {
	w, svc := newWorkload(t, s.streaming), lab.Service("wide", inet.IPv4)
	svc.Spec.Ports = nil
	for i := range int32(100) {
		svc.Spec.Ports = append(svc.Spec.Ports, corev1.ServicePort{Name: fmt.Sprint("p", i), Port: 1000 + i})
	}
	for i := range 50 {
		svc.Spec.ExternalIPs = append(svc.Spec.ExternalIPs, fmt.Sprint("198.18.0.", i+1))
	}
	replaceOne := func(t lab.TB) {
		w.changes++
		slice := lab.Slice(svc.Name, inet.IPv4, numbers(w.changes, 3)...)
		port := slice.Ports[0]
		slice.Ports = nil
		for _, p := range svc.Spec.Ports {
			port.Name = &p.Name
			slice.Ports = append(slice.Ports, port)
		}
		w.api.Apply(t, slice)
	}
	w.api.Apply(t, svc)
	replaceOne(t)
	s.table(t, "A wide Service", func(t lab.TB, b lab.Backend) (c column) {
		n := w.addNode(t, b)
		n.startProxy(t, usualSyncPeriod)
		n.startExporter(t)
		c.addShares("CPU at three pods replaced a second ÷ kube-proxy's", n.sharesDuring(t, func() {
			repeat(2*s.churn, time.Second/3, func() { replaceOne(t) })
		}))
		n.awaitExporter(t, true)
		n.stopExporter(t, 0)
		c.addMemory(n.memory, n.proxy.Usage(t).PeakRSS)
		return c
	})
}
