package capture

import (
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
	"time"

	"proxyhealth_exporter/internal/judge/dataplane"
	"proxyhealth_exporter/internal/node/inet"
	"proxyhealth_exporter/internal/node/network"
	"proxyhealth_exporter/internal/node/ruleset"
	"proxyhealth_exporter/internal/read/source"
)

// This file has the snapshot format, which docs/snapshot.md describes. Every version must stay
// readable, so the types here only gain fields. So do the five that it borrows: network.Host,
// ruleset.IPSet, ipvs.State, snapshot.Details and kubeproxy.HealthAnswers.

// formatVersion rises when an older reader would misjudge a newer file. A field or a file
// that it may safely pass over needs no new version.
const formatVersion = 2

// The files in a snapshot. [listingName] and [ipvsName] give the others.
const (
	manifestFile  = "manifest.json"
	nftablesFile  = "nftables.jsonl"
	objectsFile   = "objects.json"
	kubeProxyFile = "kube-proxy.json"
	hostFile      = "host.json"
	ipsetsFile    = "ipsets.json"
	healthFile    = "health-checks.json"
	detailsFile   = "details.json"
	statusFile    = "status.json"
)

type manifest struct {
	FormatVersion int       `json:"format_version"`
	Time          time.Time `json:"time"`
	Node          string    `json:"node,omitempty"`
	// Exporter is the version of the program that wrote the snapshot.
	Exporter string `json:"exporter_version,omitempty"`
	Kernel   string `json:"kernel,omitempty"`
	// ByteOrder is that of the netlink messages.
	ByteOrder string `json:"byte_order"`
	// Files lists the others, so that a missing one is noticed.
	Files []string `json:"files"`

	IPv4 familyManifest `json:"ipv4"`
	IPv6 familyManifest `json:"ipv6"`
	// API is absent if there was no API to ask, and no file of objects.
	API *apiManifest `json:"api,omitempty"`

	IPTablesVariantUnknown bool     `json:"iptables_variant_unknown,omitempty"`
	Notes                  []string `json:"notes,omitempty"`
}

func (m *manifest) family(f inet.Family) *familyManifest {
	return inet.PerFamily[*familyManifest]{&m.IPv4, &m.IPv6}[f]
}

type familyManifest struct {
	// Given and Partial are as in [snapshot.Saved].
	Given   bool   `json:"given"`
	Partial string `json:"partial,omitempty"`
	// Readers is empty for a snapshot that was made of files.
	Readers []readerManifest `json:"readers,omitempty"`
}

type readerManifest struct {
	Source   source.Name         `json:"source"`
	Backends []dataplane.Backend `json:"backends"`
	outcome
}

type apiManifest struct {
	outcome
	Partial     bool      `json:"partial,omitempty"`
	BehindSince time.Time `json:"behind_since,omitzero"`
	// EndpointNodes is set when an endpoint without a node's name in objects.json had none in the API.
	EndpointNodes bool `json:"endpoint_nodes,omitempty"`
}

// savedHost is host.json.
type savedHost struct {
	outcome
	Network *network.Host `json:"network,omitempty"`
}

// outcome is how a read went. The zero value is a success.
type outcome struct {
	// Absent is set if the kernel lacks the interface.
	Absent bool   `json:"absent,omitempty"`
	Error  string `json:"error,omitempty"`
}

func outcomeOf(s source.Status) outcome {
	switch {
	case s.Absent():
		return outcome{Absent: true}
	case s.Err != nil:
		return outcome{Error: s.Err.Error()}
	case !s.Tried:
		return outcome{Error: "it had not answered when the snapshot was taken"}
	}
	return outcome{}
}

func (o outcome) status(at time.Time) source.Status {
	switch {
	case o.Absent:
		return source.Status{Tried: true, Err: source.ErrAbsent, AsOf: at}
	case o.Error != "":
		return source.Status{Tried: true, Err: errors.New(o.Error), Errors: 1}
	}
	return source.Status{Tried: true, AsOf: at}
}

func nativeByteOrder() string {
	if binary.NativeEndian.Uint16([]byte{1, 0}) == 1 {
		return "little"
	}
	return "big"
}

// listingName names the file of an iptables table, such as ip6tables-legacy-nat.rules.
func listingName(id ruleset.TableID) string {
	variant := "legacy"
	if id.Engine == ruleset.NFTables {
		variant = "nft"
	}
	return fmt.Sprintf("%s-%s-%s.rules", iptablesProgram(id.Family), variant, id.Name)
}

func ipvsName(f inet.Family) string { return "ipvs-" + strings.ToLower(f.String()) + ".json" }

func iptablesProgram(f inet.Family) string { return inet.PerFamily[string]{"iptables", "ip6tables"}[f] }

// listingID is the inverse of [listingName].
func listingID(name string) (ruleset.TableID, bool) {
	for _, f := range inet.Families() {
		for _, engine := range []ruleset.Engine{ruleset.XTables, ruleset.NFTables} {
			for _, table := range []string{"raw", "mangle", "nat", "filter", "security"} {
				if id := (ruleset.TableID{Engine: engine, Family: f, Name: table}); listingName(id) == name {
					return id, true
				}
			}
		}
	}
	return ruleset.TableID{}, false
}
