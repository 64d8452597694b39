package cluster

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// maxObjectSize is several times what etcd stores.
const maxObjectSize = 16 << 20

var errMalformed = errors.New("the answer is not in the API's format")

// message is an API type with generated protobuf code.
type message interface{ Unmarshal([]byte) error }

// decoder fills in a message. It is valid only during the call that it is given to.
type decoder func(message) error

// format is a wire format. client-go's decoders hold a whole list in memory
// twice, which would set the process's peak; these hold one object.
type format interface {
	// object decodes a whole response, or the object of a watch event.
	object(data []byte, into message) error
	// list calls item for each item, and returns the list's version.
	list(r io.Reader, item func(decoder) error) (string, error)
	// events returns a function that reads the next event, or io.EOF at a clean end.
	events(r io.Reader) func(*metav1.WatchEvent) error
}

type jsonFormat struct{}

func (jsonFormat) object(data []byte, into message) error { return json.Unmarshal(data, into) }

func (jsonFormat) events(r io.Reader) func(*metav1.WatchEvent) error {
	d := json.NewDecoder(r)
	return func(e *metav1.WatchEvent) error { return d.Decode(e) }
}

func (jsonFormat) list(r io.Reader, item func(decoder) error) (string, error) {
	d := json.NewDecoder(r)
	if open, err := d.Token(); err != nil || open != json.Delim('{') {
		return "", errMalformed
	}
	var meta metav1.ListMeta
	for d.More() {
		key, err := d.Token()
		switch {
		case err != nil:
		case key == "metadata":
			err = d.Decode(&meta)
		case key == "items":
			err = jsonItems(d, item)
		default:
			err = d.Decode(new(json.RawMessage))
		}
		if err != nil {
			return "", unexpectedEOF(err)
		}
	}
	_, err := d.Token()
	return meta.ResourceVersion, unexpectedEOF(err)
}

func jsonItems(d *json.Decoder, item func(decoder) error) error {
	open, err := d.Token()
	if err != nil || open == nil {
		return err
	}
	if open != json.Delim('[') {
		return errMalformed
	}
	for d.More() {
		if err := item(func(m message) error { return d.Decode(m) }); err != nil {
			return err
		}
	}
	_, err = d.Token()
	return err
}

// protobufFormat is a magic number, then a runtime.Unknown that wraps the object.
type protobufFormat struct{}

const (
	protobufMagic = "k8s\x00"
	fieldRaw      = 2 // of runtime.Unknown
	fieldListMeta = 1 // of any list
	fieldItems    = 2
)

func (protobufFormat) object(data []byte, into message) error {
	data, ok := bytes.CutPrefix(data, []byte(protobufMagic))
	if !ok {
		return errMalformed
	}
	var envelope runtime.Unknown
	if err := envelope.Unmarshal(data); err != nil {
		return err
	}
	return into.Unmarshal(envelope.Raw)
}

func (protobufFormat) events(r io.Reader) func(*metav1.WatchEvent) error {
	in := &fieldReader{r: bufio.NewReader(r)}
	return func(e *metav1.WatchEvent) error {
		var size [4]byte
		if _, err := io.ReadFull(in.r, size[:]); err != nil {
			return err
		}
		frame, err := in.read(uint64(binary.BigEndian.Uint32(size[:])))
		if err != nil {
			return err
		}
		return e.Unmarshal(frame)
	}
}

func (protobufFormat) list(r io.Reader, item func(decoder) error) (string, error) {
	in := &fieldReader{r: bufio.NewReaderSize(r, 32<<10)}
	magic, err := in.read(uint64(len(protobufMagic)))
	if err != nil {
		return "", err
	}
	if string(magic) != protobufMagic {
		return "", errMalformed
	}
	for {
		field, size, err := in.header()
		if err != nil {
			return "", err
		}
		if field == fieldRaw {
			return in.items(in.offset+size, item)
		}
		if _, err := in.read(size); err != nil {
			return "", err
		}
	}
}

// fieldReader reads length-delimited protobuf fields, the only kind in an envelope or a list.
type fieldReader struct {
	r      *bufio.Reader
	offset uint64
	buf    []byte
}

func (in *fieldReader) items(end uint64, item func(decoder) error) (string, error) {
	var meta metav1.ListMeta
	for in.offset < end {
		field, size, err := in.header()
		if err != nil {
			return "", err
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
			return "", err
		}
	}
	if in.offset != end {
		return "", errMalformed
	}
	return meta.ResourceVersion, nil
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
