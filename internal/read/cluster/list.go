package cluster

import (
	"bufio"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// maxObjectSize is several times what etcd stores.
const maxObjectSize = 16 << 20

// A protobuf answer is a magic number, then a runtime.Unknown that wraps the list:
// https://kubernetes.io/docs/reference/using-api/api-concepts/#protobuf-encoding
const (
	protobufMagic = "k8s\x00"
	fieldRaw      = 2 // of runtime.Unknown
	fieldListMeta = 1 // of any list
	fieldItems    = 2
)

var errMalformed = errors.New("the answer is not in the API's format")

// message is an API type with generated protobuf code.
type message interface{ Unmarshal([]byte) error }

// decoder fills in a message. It is valid only during the call that it is given to.
type decoder func(message) error

// readList calls item for each item of a list, so that only one is whole at a time. client-go would hold the answer
// twice and every object besides, which would set the process's peak. Asking for pages is no way round that: many
// servers ignore the limit on a list from their cache, and send any other paged list to etcd.
func readList(r io.Reader, item func(decoder) error) (metav1.ListMeta, error) {
	in := bufio.NewReaderSize(r, 32<<10)
	read := readJSONList
	if magic, _ := in.Peek(len(protobufMagic)); string(magic) == protobufMagic {
		read = readProtobufList
	}
	meta, err := read(in, item)
	if err == nil && meta.ResourceVersion == "" {
		err = errMalformed
	}
	return meta, err
}

// readJSONList is for proxies that don't pass protobuf on. It does hold the whole answer.
func readJSONList(r *bufio.Reader, item func(decoder) error) (metav1.ListMeta, error) {
	var list metav1.List
	if err := json.NewDecoder(r).Decode(&list); err != nil {
		return list.ListMeta, fmt.Errorf("%w: %w", errMalformed, err)
	}
	for _, raw := range list.Items {
		if err := item(func(m message) error { return json.Unmarshal(raw.Raw, m) }); err != nil {
			return list.ListMeta, err
		}
	}
	return list.ListMeta, nil
}

func readProtobufList(r *bufio.Reader, item func(decoder) error) (metav1.ListMeta, error) {
	in := &fieldReader{r: r}
	for skip := uint64(len(protobufMagic)); ; {
		if _, err := in.read(skip); err != nil {
			return metav1.ListMeta{}, err
		}
		field, size, err := in.header()
		if err != nil {
			return metav1.ListMeta{}, err
		}
		if field == fieldRaw {
			return in.items(in.offset+size, item)
		}
		skip = size
	}
}

// fieldReader reads length-delimited protobuf fields, the only kind in an envelope or a list.
type fieldReader struct {
	r      *bufio.Reader
	offset uint64
	buf    []byte
}

func (in *fieldReader) items(end uint64, item func(decoder) error) (meta metav1.ListMeta, err error) {
	for in.offset < end {
		field, size, err := in.header()
		if err != nil {
			return meta, err
		}
		data, err := in.read(size)
		switch {
		case err != nil:
		case field == fieldListMeta:
			err = meta.Unmarshal(data)
		case field == fieldItems:
			err = item(func(m message) error { return m.Unmarshal(data) })
		}
		if err != nil {
			return meta, err
		}
	}
	if in.offset != end {
		return meta, errMalformed
	}
	return meta, nil
}

// ReadByte lets binary.ReadUvarint advance the offset.
func (in *fieldReader) ReadByte() (byte, error) {
	in.offset++
	return in.r.ReadByte()
}

func (in *fieldReader) header() (field protowire.Number, size uint64, err error) {
	tag, err := binary.ReadUvarint(in)
	if err != nil {
		return 0, 0, unexpectedEOF(err)
	}
	field, wireType := protowire.DecodeTag(tag)
	if wireType != protowire.BytesType {
		return 0, 0, errMalformed
	}
	size, err = binary.ReadUvarint(in)
	return field, size, unexpectedEOF(err)
}

// read returns the next bytes, valid until the next call.
func (in *fieldReader) read(size uint64) ([]byte, error) {
	if size > maxObjectSize {
		return nil, fmt.Errorf("%w: an object of %d bytes", errMalformed, size)
	}
	in.offset += size
	in.buf = slices.Grow(in.buf[:0], int(size))[:size]
	_, err := io.ReadFull(in.r, in.buf)
	return in.buf, unexpectedEOF(err)
}

func unexpectedEOF(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}
