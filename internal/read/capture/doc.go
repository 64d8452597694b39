// Package capture turns saved files into a snapshot, and a snapshot into a file.
//
// It reads the output of iptables-save, nft and kubectl as people really save and
// paste it. A partial view is not a broken node, so where a file shows that it
// leaves something out, the snapshot says so. What can't be read is refused with
// its name and the command that gives what is needed.
//
// # The snapshot format
//
// docs/snapshot.md lists the files, and the types in format.go give their fields. The manifest is written first, but
// any order is read. internal/lab/testdata/snapshots has a file of each version, which must open for ever.
//
//   - nftables.jsonl has one generation of the ip, ip6, inet, netdev and bridge tables, one netlink message a line.
//     Rules come last, each chain's together and in order. The bytes are decoded at each reading by the code that reads
//     a live node, so a later release can understand more of an old snapshot, and editing "text" changes no verdict. A
//     set that packets fill is saved without its elements, which are clients' addresses.
//   - objects.json is rebuilt from the fields that the exporter uses. A selector becomes a placeholder, the Node's
//     addresses keep their order but not their type, and a LoadBalancer with nothing of its own yet appears as a
//     NodePort.
//   - host.json has every routing table, without cached or dead routes and those for one type of service. Above 100,000
//     routes, too_many_routes stands in their place. Only neighbours that never expire are kept.
//   - ipsets.json leaves out a set that tests a hardware address or a mark, has a bitmask, or has a physdev or wildcard
//     interface.
//   - In health-checks.json the code is 0 for no answer, and -1 for another program's. In details.json a part that
//     could not be read is null.
//
// Version 1 lacks the netdev and bridge tables, and the elements of sets with timeouts. In place of routing tables it
// has the kernel's route for each span of addresses, which is read as tables that route alike. Its ipsets, except
// kube-proxy's, and its settings other than forwarding and bridge netfilter count as unknown. Without
// api.endpoint_nodes in the manifest, every endpoint is taken to be on some node.
package capture
