// Package lab runs etcd, kube-apiserver, kube-proxy and the exporter in
// throwaway network namespaces, for tests, benchmarks and the demo.
//
//	func TestMain(m *testing.M) { lab.Main(m) }
//
//	func TestIPv6Fails(t *testing.T) {
//		c := lab.New(t)
//		c.Apply(t, lab.App("web", 2)...)
//		proxy := c.StartProxy(t, lab.ProxyOptions{Backend: lab.NFTables})
//		e := c.StartExporter(t, lab.ExporterOptions{})
//		e.Await(t, lab.Healthy, lab.Healthy)
//
//		proxy.FailWrites(t, inet.IPv6)
//		c.Apply(t, lab.App("web", 3)...)
//		e.Await(t, lab.Healthy, lab.Stale)
//	}
//
// Whatever is started ends with the TB that started it, and shows its log if
// that TB has failed. Labs share no network state, so they can run in parallel.
//
// [Main] runs the test binary again in new network, mount and PID namespaces, so tests have no network. There is no
// kubelet or controller: tests write the Node, Services and EndpointSlices. kube-proxy and the exporter have only the
// rights of system:node-proxier. A race report or a panic in the exporter's log fails the test.
//
//	To get                                   Use
//	A kernel with no cluster                 NewNamespace
//	Another node on the same control plane   c.AddNode
//	One family's writes failing              proxy.FailWrites, or ProxyOptions.Failing
//	A silent or broken path to the API       Relay.Silence, Relay.Refuse
//	Late lists or watches                    NewGateway
//	A frozen, stopped or restarted process   Freeze, Stop, Kill, Restart, c.RestartAPI
//	Which endpoint answers                   c.ServeEndpoints, then Reach from c.Outside, c.Pod or the node
//	A connection's fate and source address   c.AddWiredNode or c.AddRoutedNode, then Call
//	The same with no cluster                 NewBareNode, or firewall.NewNode to load rules on it
//	Random Services and churn                package gen
//
// # Real connections
//
//	Outside ─ eth0 ─ the node ─ eth1 ─ Backends (a second node and its pods)
//	                   cni0
//	         Pod ───────┼─────── two server pods
//
// A wired node has TCP and UDP servers in its pods, on the second node and on itself. Each tells its client the
// addresses that it saw. The second node has no route to the outside, so its replies are lost unless the node has
// masqueraded. A routed node has an interface for each pod in place of the bridge.
//
// A call has no timeout. Client and servers run on one thread, which waits until the kernel has moved every packet that
// it sent, so a busy machine can't change a connection's fate.
package lab
