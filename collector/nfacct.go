package collector

import "proxyhealth_exporter/internal/show/report"

type nfacct struct{ packets, bytes metric }

func newNFAcct(d *descs) *nfacct {
	return &nfacct{
		packets: d.counter("nfacct_packets_total", "Packets counted by one of kube-proxy's nfacct objects.", "counter"),
		bytes:   d.counter("nfacct_bytes_total", "Bytes counted by one of kube-proxy's nfacct objects.", "counter"),
	}
}

func (c *nfacct) collect(out sink, r *report.Report) {
	for _, share := range r.NFAcct {
		emit(out, c.packets, share.Packets, share.Family, share.Object)
		emit(out, c.bytes, share.Bytes, share.Family, share.Object)
	}
}
