package ruleset

// Field is something about a packet that a rule can test, or that a set can be keyed on.
//
// A packet may lack a field: an untracked one has no conntrack entry, and only TCP has flags. A test of a missing
// field fails even when it is negated, because nf_tables leaves a rule at the first thing that it can't load.
type Field uint8

// The addresses.
const (
	FieldDst Field = iota
	FieldSrc
	// Conntrack's original tuple is the first packet as it came, and its reply tuple is what the server will send.
	FieldOriginalDst
	FieldOriginalSrc
	FieldReplyDst
	FieldReplySrc

	// The names of interfaces, which are empty where the hook has none.
	FieldInName
	FieldOutName

	// Numbers of one byte.
	FieldProtocol
	FieldFamily // NFPROTO_IPV4 or NFPROTO_IPV6
	FieldTCPFlags
	FieldICMPType
	FieldICMPCode
	FieldHopLimit
	FieldPacketType // PACKET_HOST or PACKET_MULTICAST
	FieldDirection  // 0 from the side that opened the connection, and 1 towards it

	// Numbers of two bytes, big-endian.
	FieldPort // the destination's
	FieldSrcPort
	FieldOriginalPort
	FieldOriginalSrcPort
	FieldReplyPort
	FieldReplySrcPort
	FieldEtherType
	FieldLength // of the IP packet with its header
	FieldMSS    // which only a packet with the SYN flag has

	// FieldZone is conntrack's zone: two bytes, in the host's order.
	FieldZone

	// Numbers of four bytes, in the host's order.
	FieldMark
	FieldConnMark
	FieldState  // one of the State bits
	FieldStatus // the Status bits
	FieldInIndex
	FieldOutIndex
	// FieldUser and FieldGroup own the packet's socket. Only a packet that the node sends has one.
	FieldUser
	FieldGroup
	// The kind of route that an address has, as RTN_LOCAL, RTN_UNICAST and so on. With OnIn or OnOut,
	// an address of another interface than the packet's is not local.
	FieldDstType
	FieldSrcType
	FieldDstTypeOnIn
	FieldSrcTypeOnIn
	FieldDstTypeOnOut
	FieldSrcTypeOnOut
	// FieldNumber is a [Pick]'s random number. It only ever ends a key.
	FieldNumber
	// FieldUnknown is a value that could not be decoded.
	FieldUnknown
)

// The bits of FieldState, as nf_tables numbers them.
const (
	StateInvalid     = 1 << 0
	StateEstablished = 1 << 1
	StateRelated     = 1 << 2
	StateNew         = 1 << 3
	StateUntracked   = 1 << 6
)

// The bits of FieldStatus. See ip_conntrack_status in
// https://github.com/torvalds/linux/blob/v6.1/include/uapi/linux/netfilter/nf_conntrack_common.h.
const (
	StatusSeenReply = 1 << 1
	StatusAssured   = 1 << 2
	StatusConfirmed = 1 << 3
	StatusSNAT      = 1 << 4
	StatusDNAT      = 1 << 5
)

// The bits of FieldTCPFlags that a handshake uses.
const (
	FlagSYN = 1 << 1
	FlagACK = 1 << 4
)

// IsAddress reports whether the field is an IP address.
func (f Field) IsAddress() bool { return f <= FieldReplySrc }

// IsName reports whether the field is an interface's name.
func (f Field) IsName() bool { return f == FieldInName || f == FieldOutName }

// HostEndian reports whether nf_tables holds the field in the host's byte order.
func (f Field) HostEndian() bool { return f >= FieldZone }

// Size returns the field's length in bytes, given that of an address.
func (f Field) Size(address int) int {
	switch {
	case f.IsAddress():
		return address
	case f.IsName():
		return 16 // IFNAMSIZ
	case f < FieldPort:
		return 1
	case f <= FieldZone:
		return 2
	}
	return 4
}
