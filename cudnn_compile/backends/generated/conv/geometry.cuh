// X is IMAGES by C by H by W, DY or Y is IMAGES by K by P by Q, and a filter is R by S.
constexpr int IMAGES = $images, C = $c, H = $h, W = $w, K = $k, P = $p, Q = $q, R = $r, S = $s;
constexpr int STRIDE_H = $stride_h, STRIDE_W = $stride_w, DILATE_H = $dilate_h, DILATE_W = $dilate_w;
constexpr int PAD_H = $pad_h, PAD_W = $pad_w;
constexpr int WINDOW = $window;  // the rows of DY that one row of X meets
constexpr bool FLIPPED = $flipped;
// The strides, in elements.
constexpr auto X_IMAGE = $x_image;
constexpr auto X_CHANNEL = $x_channel;
constexpr auto X_ROW = $x_row;
constexpr auto X_COLUMN = $x_column;
constexpr auto DY_IMAGE = $dy_image;
constexpr auto DY_ROW = $dy_row;
constexpr auto DY_COLUMN = $dy_column;
