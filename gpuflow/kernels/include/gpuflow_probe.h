// Describes types as JSON at compile time. signatures.py reads the text back from the PTX.
// Comes before the user's code and macros, includes nothing, and ends with what NVRTC lacks.
namespace gpuflow_probe {
#define GPUFLOW_CONSTANT __host__ __device__ constexpr
using size_type = decltype(sizeof(0));

template <size_type Capacity> struct Text {
  char characters[Capacity + 1] = {};
  size_type length = 0;

  GPUFLOW_CONSTANT void put(char character) {
    if (length < Capacity) characters[length] = character;
    ++length;
  }
  GPUFLOW_CONSTANT void put(const char* text) {
    while (*text) put(*text++);
  }
  GPUFLOW_CONSTANT void number(size_type value) {
    if (value >= 10) number(value / 10);
    put(char('0' + value % 10));
  }
  GPUFLOW_CONSTANT void field(const char* name, size_type value) {
    put(",\""), put(name), put("\":"), number(value);
  }
};

template <class...> using Void = void;
template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T, class... Choices> constexpr bool one_of = (same<T, Choices> || ...);

template <class T> struct Bare { using type = T; };
template <class T> struct Bare<const T> { using type = T; };
template <class T> struct Bare<volatile T> { using type = T; };
template <class T> struct Bare<const volatile T> { using type = T; };

template <class T> struct Pointer { enum { is = false }; };
template <class T> struct Pointer<T*> { enum { is = true }; using target = T; };
template <class T> struct Pointer<T* __restrict__> : Pointer<T*> {};
template <class T> struct Pointer<T&> : Pointer<T*> {};

template <class T> struct Array { enum : size_type { count = 0 }; };
template <class T, size_type N> struct Array<T[N]> { enum : size_type { count = N }; using element = T; };

template <class T, class = void> constexpr bool complete = false;
template <class T> constexpr bool complete<T, Void<T(*)[1], decltype(sizeof(T[1]))>> = true;

template <class T> GPUFLOW_CONSTANT const char* spelled() { return __PRETTY_FUNCTION__; }

// An aggregate has as many members as it takes empty braces, unless the first is for a base class.
template <class T> struct AnyBase {
  template <class Base, class = char[__is_base_of(Base, T) && !same<Base, T> ? 1 : -1]>
  __host__ __device__ operator Base() const;
};
template <class T, class = void> constexpr bool derived = false;
template <class T> constexpr bool derived<T, Void<decltype(T{AnyBase<T>{}})>> = true;

// Specialised by signatures.py for every count.
template <class T, int Count, class = void> constexpr bool takes = false;
template <int Count> struct Members;

template <class T, int Count = 0> GPUFLOW_CONSTANT int member_count() {
  if constexpr (takes<T, Count + 1>) return member_count<T, Count + 1>();
  else return Count;
}

// For other classes the count comes from outside, by a specialisation.
template <class T> struct GpuflowCount { enum { gpuflow_count = 0 }; };

template <class T> GPUFLOW_CONSTANT int listable_members() {
  if constexpr (GpuflowCount<T>::gpuflow_count > 0) {
    return GpuflowCount<T>::gpuflow_count;
  } else if constexpr (__is_class(T) && __is_aggregate(T)) {
    if constexpr (!derived<T>) return member_count<T>() < GPUFLOW_MEMBER_LIMIT ? member_count<T>() : 0;
  }
  return 0;
}

template <class T, bool Deep, class Out> GPUFLOW_CONSTANT void describe(Out& out);

template <class... Types> struct List {};
template <class T> using MemberTypes = decltype(Members<listable_members<T>()>::types(*(T*)nullptr));

template <class Out, class... Types> GPUFLOW_CONSTANT void describe_members(Out& out, List<Types...>) {
  out.put(",\"members\":[");
  ((describe<Types, true>(out), out.put(",")), ...);
  out.put("null]");
}

// No constant expression yields an offset without the member's name, but the optimiser folds the difference
// of two addresses. Each becomes a comment in the PTX, in the order of describe(). A bit-field arrives here
// as a copy, whose distance is no constant.
template <class T> __device__ __forceinline__ void mark_offsets(const T& value);

template <class T, class Member> __device__ __forceinline__ void mark_member(const T& whole, const Member& member) {
  long long offset = (const char*)__builtin_addressof(member) - (const char*)__builtin_addressof(whole);
  asm volatile("// gpuflow_offset %0;" ::"l"(offset));
  mark_offsets(member);
}

template <class T> __device__ __forceinline__ void mark_offsets(const T& value) {
  if constexpr (Array<T>::count > 0) mark_offsets(value[0]);
  else if constexpr (listable_members<T>() > 0) Members<listable_members<T>()>::mark(value);
}

template <class T> GPUFLOW_CONSTANT const char* number_kind() {
  if constexpr (__is_enum(T)) return number_kind<__underlying_type(T)>();
  else if constexpr (same<T, bool>) return "bool";
  else if constexpr (one_of<T, float, double>) return "float";
  else if constexpr (one_of<T, char, signed char, short, int, long, long long, wchar_t>) return "int";
  else if constexpr (one_of<T, unsigned char, unsigned short, unsigned, unsigned long, unsigned long long,
                            char16_t, char32_t>) return "uint";
  else return "other";
}

template <class Qualified, bool Deep, class Out> GPUFLOW_CONSTANT void describe(Out& out) {
  using T = typename Bare<Qualified>::type;
  out.put("{\"name\":\"");
  for (const char* name = spelled<T>(); *name; ++name) {
    if (*name == '"' || *name == '\\') out.put('\\');
    out.put(*name);
  }
  out.put("\"");
  out.field("const", same<const Qualified, Qualified> && !same<T, Qualified>);
  if constexpr (bool(Pointer<T>::is)) {
    out.put(",\"pointee\":");
    describe<typename Pointer<T>::target, false>(out);
  } else if constexpr (complete<T>) {
    out.field("size", sizeof(T));
    out.field("alignment", alignof(T));
    if constexpr (Array<T>::count > 0) {
      out.field("count", Array<T>::count);
      out.put(",\"element\":");
      describe<typename Array<T>::element, Deep>(out);
    } else if constexpr (__is_class(T) || __is_union(T)) {
      if constexpr (Deep) {
        out.field("uncounted", !__is_aggregate(T) && !__is_union(T) && !__is_polymorphic(T));
        if constexpr (listable_members<T>() > 0) describe_members(out, MemberTypes<T>{});
      }
    } else {
      out.put(",\"number\":\""), out.put(number_kind<T>()), out.put("\"");
    }
  }
  out.put("}");
}

template <size_type Capacity, bool Deep, class... Types> GPUFLOW_CONSTANT Text<Capacity> write() {
  Text<Capacity> out;
  out.put("[");
  ((describe<Types, Deep>(out), out.put(",")), ...);
  out.put("null]");
  return out;
}

template <bool Deep, class... Types> struct Table {
  enum : size_type { length = write<0, Deep, Types...>().length };
  using type = Text<length>;
  static GPUFLOW_CONSTANT type make() { return write<length, Deep, Types...>(); }
};

// The names from here on are used after the user's code, and have a prefix to stay clear of its macros.
template <class... Parameters>
__host__ __device__ Table<false, Parameters...> gpuflow_signature(void (*)(Parameters...));

template <int Index, class First, class... Rest> struct Nth : Nth<Index - 1, Rest...> {};
template <class First, class... Rest> struct Nth<0, First, Rest...> { using type = First; };
template <int Index, class... Parameters>
__host__ __device__ typename Nth<Index, Parameters...>::type gpuflow_parameter(void (*)(Parameters...));

template <class T> __device__ __forceinline__ void gpuflow_mark(const void* storage) {
  if constexpr (__is_class(T)) mark_offsets(*(const T*)storage);
}

template <class T> using GpuflowTarget = typename Pointer<T>::target;
template <class T> using GpuflowShallow = Table<false, T>;
template <class T> using GpuflowLayout = Table<true, T>;
template <class Table> using Storage = typename Table::type;
template <class Table> GPUFLOW_CONSTANT Storage<Table> gpuflow_contents() { return Table::make(); }
}  // namespace gpuflow_probe

#ifdef __CUDACC_RTC__
// Under nvcc these are always there, through the host's headers.
typedef unsigned int uint;
typedef unsigned short ushort;

// The driver supplies this function when it loads a cubin. NVRTC's built-in headers leave it out.
extern "C" __device__ __cudart_builtin__ void cudaGraphSetConditional(unsigned long long handle, unsigned int value);
#endif
