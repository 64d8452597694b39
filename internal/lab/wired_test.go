package lab_test

import (
	"net/netip"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"proxyhealth_exporter/internal/lab"
	"proxyhealth_exporter/internal/node/inet"
)

// Other tests take these connections for the truth, so this one holds them to what is known of kube-proxy.
func TestWiredNode(t *testing.T) {
	t.Parallel()
	api := lab.New(t)
	c := api.AddWiredNode(t, "wired")
	for _, name := range []string{"near", "far", "none"} {
		svc := lab.Service(name)
		svc.Spec.Ports = append(svc.Spec.Ports,
			corev1.ServicePort{Name: "udp", Protocol: corev1.ProtocolUDP, Port: lab.Port})
		c.Apply(t, svc)
	}
	for _, f := range inet.Families() {
		near, far := lab.WithLocal(lab.Slice("near", f), lab.LocalIP(f, 0)), lab.Slice("far", f, 0)
		udp := near.Ports[0]
		udp.Name, udp.Protocol = new("udp"), new(corev1.ProtocolUDP)
		near.Ports, far.Ports = append(near.Ports, udp), append(far.Ports, udp)
		c.Apply(t, near, far)
	}
	proxy := c.StartProxy(t, lab.ProxyOptions{Backend: lab.IPTablesNFT, NodeName: lab.NodeName})

	for _, f := range inet.Families() {
		proxy.AwaitRule(t, f, lab.EndpointIP(f, 0).String())
		near, far, none := c.Frontend(t, "near", f), c.Frontend(t, "far", f), c.Frontend(t, "none", f)
		answered := func(server, client netip.Addr) lab.Result {
			return lab.Result{Fate: lab.Answered, Server: netip.AddrPortFrom(server, lab.TargetPort), Client: client}
		}
		local, remote, bridge := lab.LocalIP(f, 0), lab.EndpointIP(f, 0), lab.PodIP(f).Prev()
		uplink := netip.MustParseAddr([]string{"172.31.255.1", "fd00:172:31::1"}[f])
		lost, refused := lab.Result{Fate: lab.Lost}, lab.Result{Fate: lab.Refused}
		cases := []struct {
			name string
			from *lab.Namespace
			to   netip.AddrPort
			want [2]lab.Result // with masquerading, and without
		}{
			{"pod to its bridge", c.Pod, near, [2]lab.Result{answered(local, lab.PodIP(f)), answered(local, lab.PodIP(f))}},
			{"pod to afar", c.Pod, far, [2]lab.Result{answered(remote, lab.PodIP(f)), answered(remote, lab.PodIP(f))}},
			{"hairpin", c.LocalPod(0), near, [2]lab.Result{answered(local, bridge), lost}},
			{"node", c.Namespace, far, [2]lab.Result{answered(remote, uplink), answered(remote, lab.NodeIP(f))}},
			{"outside to a pod", c.Outside, near, [2]lab.Result{answered(local, bridge), answered(local, lab.OutsideIP(f))}},
			{"outside to afar", c.Outside, far, [2]lab.Result{answered(remote, uplink), lost}},
			{"pod to no endpoints", c.Pod, none, [2]lab.Result{refused, refused}},
			{"node to no endpoints", c.Namespace, none, [2]lab.Result{refused, refused}},
		}
		for step := range 2 {
			for _, tc := range cases {
				for i := range 200 {
					conn := lab.Connection{From: tc.from, Protocol: []inet.Protocol{inet.TCP, inet.UDP}[i%2], To: tc.to}
					if tc.from == c.LocalPod(0) {
						conn.Source = local
					}
					if got := c.Call(t, conn); got != tc.want[step] {
						t.Errorf("%v, step %d, %s, call %d over %v: %v, want %v", f, step, tc.name, i, conn.Protocol,
							got, tc.want[step])
						break
					}
				}
			}
			c.Run(t, lab.IPTablesNFT.IPTables(f), "-t", "nat", "-F", "KUBE-POSTROUTING")
		}
	}
}
